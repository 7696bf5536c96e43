"""The duel: two contestants are scored on the same items, and a statistical test gives the verdict.

`task.py` says what a duel needs of a task, and `text.py` has the tasks on text. `duel.py` plays any task and stores its
outcomes, and `verdict.py` turns them into a verdict with the tests in `statistics`.
The other modules help one of those:

- before a duel on text, `sides.py` opens the contestants, with `default_metric.py`, `default_king.py` and
  `references.py`;
- during it, `outcomes.py` and `likelihoods.py` score the items, and `play.py` logs each side's outcomes;
- afterwards, `pairing.py` pairs the scores, and `checks.py` may withhold a `go`, on what `contamination.py`,
  `fairness.py`, `conventions.py`, `collapse.py` and `score_checks.py` find;
- `result.py`, `remarks.py` and `breakdown.py` put the result into words and figures.

`judge.py` has a model score a finished duel's answers, and `unreferenced` has a person do so. `cascade.py` and
`proof.py` prove the confidence above which a student may answer for its teacher.
"""
