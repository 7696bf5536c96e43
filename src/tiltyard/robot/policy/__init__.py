"""The networks, and a trained policy as a robot calls it."""
