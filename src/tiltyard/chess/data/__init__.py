"""Games and positions: reading them, their notation, the rules in NumPy, and an engine's labels."""
