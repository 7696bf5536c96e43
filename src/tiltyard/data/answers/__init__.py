"""What users say that answers must be: lists of labels, scores, JSON Schemas and tools' schemas."""
