"""Reinforcement learning from rewards, by GRPO and its variants.

Start with `grpo.py`, which builds the job. `rollouts.py` defines the words *group*, *draw* and *sample*.
"""
