"""The training loop that every method shares, with its optimisers, checkpoints and tracking.

Read `objective.py` (what a method supplies), `learner.py` (one step), `loop.py` (all steps) and `job.py` (a whole run).
"""
