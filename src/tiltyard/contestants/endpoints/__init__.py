"""Calls to OpenAI-compatible endpoints, as a contestant or as a judge."""
