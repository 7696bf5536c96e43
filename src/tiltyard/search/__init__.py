"""Searches within a budget of time: `auto` races kinds of model, and `tune` tries the settings of one.

Both choose on validation rows, which are taken from the training rows, so that only the winner meets the holdout.
"""
