"""Playing with a trained model: evaluation, duels, and games against a person. Start with player.py."""
