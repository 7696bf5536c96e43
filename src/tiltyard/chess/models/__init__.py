"""The two chess networks, their tokenizers, and the folder in which one is saved as a challenge entry."""
