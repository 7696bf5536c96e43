"""Training a player, on human moves or on the labels of a teacher engine. Start with train.py."""
