"""Finding, loading, adapting, exporting and checking models."""
