"""The verdict of a duel whose rows have no references.

Both sides answer every row, as in any duel. `answers` says where they disagree, `choices` stores what a person decided
there, and `review` makes a verdict of that, with the labels and slices that `doubts` finds. The package `reviewing`
asks the person.
"""
