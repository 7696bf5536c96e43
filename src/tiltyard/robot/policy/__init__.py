"""The policy's networks, and the trained policy that a robot calls.

Read `network` first. Shapes use these letters: B rows in a batch, V cameras, H by W pixels, N tokens, T action steps,
A arms and D draws of noise for each row.
"""
