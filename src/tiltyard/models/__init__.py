"""Find a model's files, load it, choose which of its weights train, and save it."""
