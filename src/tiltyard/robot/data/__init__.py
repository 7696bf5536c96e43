"""Demonstrations on disk: zarr stores of poses, and LeRobot recordings of joints."""
