"""The duel: two contestants are scored on the same items, and a statistical test gives the verdict.

`task.py` says what a duel needs of a task, and `text.py` has the tasks on text. `duel.py` plays any task and stores its
outcomes, and `verdict.py` turns them into a verdict with the tests in `statistics`.
"""
