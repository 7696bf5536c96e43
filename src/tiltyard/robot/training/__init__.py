"""Imitation learning: from demonstrations to a policy. Read `trainer` first."""
