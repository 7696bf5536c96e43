"""The forward pass of a language model: log-probabilities of prefix trees, and sampling.

Read `tree.py`, `model.py` and `sampling/sampler.py` first. Everything else makes those three fast, or checks them.
"""
