"""`tiltyard review`: ask a person which answer is right where a duel's sides disagree, on a page or in a sheet.

The verdict itself is made in `arena/unreferenced`.
"""
