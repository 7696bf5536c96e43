"""The one duel, and its statistics."""
