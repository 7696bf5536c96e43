"""Constrained decoding: grammars for schemas and tool calls, and the masks that enforce them."""
