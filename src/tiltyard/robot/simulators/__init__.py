"""Simulated worlds, and the commands that record and try policies in them."""
