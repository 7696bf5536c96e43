"""What writes an agent's turns, and the environments and terminals that answer its commands."""
