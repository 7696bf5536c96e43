"""The HTML report of a run or a duel. It is drawn from their folders alone, so it needs no model. See `page.py`."""
