"""The tests behind a verdict: of paired differences, with a tolerance, in sequence, over seeds and by slice."""
