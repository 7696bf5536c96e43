"""Stages chained from one YAML file, and the king that their duels crown."""
