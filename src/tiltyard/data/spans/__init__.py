"""Spans: labelled stretches of a text, such as names. They are read in the forms that people and models write.

Start with `span`. `mentions` parses an answer, `locate` finds its quotes in the text, and `reader` does both for a
model's answer. `references` is the strict form of that, for true spans. `tags` converts to and from BIO tags.
"""
