"""Simulated environments, and the commands that record experts and test policies in them. Read `simulator` first."""
