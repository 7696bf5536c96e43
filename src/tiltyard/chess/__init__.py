"""Chess players for the million-parameter challenge."""
