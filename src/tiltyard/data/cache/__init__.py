"""Rows and their tokens on disk, for data that is too large for memory.

`stored_rows` and `stored_examples` are the entry points. `row_cache` is the format on disk, and `entries` the locking
and deleting of its folders.
"""
