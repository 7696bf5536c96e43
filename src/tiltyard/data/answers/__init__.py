"""What users say that answers must be: lists of labels, JSON Schemas and tools' schemas."""
