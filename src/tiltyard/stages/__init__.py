"""Whole jobs, assembled from the packages below."""
