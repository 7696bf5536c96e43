"""Spans: labelled stretches of a text, such as names. They are read in the forms that people and models write."""
