"""The one loop, with its optimisers, checkpoints and tracking."""
