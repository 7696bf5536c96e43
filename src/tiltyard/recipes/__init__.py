"""Jobs that are made of other jobs: recipes of stages from a YAML file, and the demo.

A recipe is checked by `plan.py` and run by `run.py`. Its duels are played by `gate.py` and recorded by `ledger.py`.
"""
