"""Give a model's answers scores, for duels and for training alike.

Start with `scorer.py`, which defines a scorer, and `resolve.py`, which finds one by its name. The built-in ones are in
`metrics.py` and `rewards.py`. `user_scorers.py` wraps a user's function, and `reward_model.py` a trained model. Most
other modules read or compare one kind of answer each: numbers, mathematics, JSON, tool calls, SQL and programs.
"""
