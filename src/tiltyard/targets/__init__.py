"""Kinds of answer: free text, a label, several labels, JSON under a schema, and tool calls. Start at `target.py`."""
