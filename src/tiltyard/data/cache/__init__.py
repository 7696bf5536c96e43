"""Rows and their tokens on disk, for data that is too large for memory."""
