"""Images in rows: where they come from, how they are read, and the tokens that stand for them."""
