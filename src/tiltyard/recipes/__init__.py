"""Jobs that are made of other jobs: recipes of stages from a YAML file, and the demo.

A recipe is checked by `plan.py` and run by `run.py`. Its duels are played by `gate.py` and recorded by `ledger.py`.
To *crown* a model is to record it as the king. An argument called `beside` is the folder of the recipe or config, where
a file is looked for if the working folder lacks it.
"""
