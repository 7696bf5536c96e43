"""The command line. It parses flags, calls the function of the same name in `tiltyard`, and prints the result.

`main.py` lists the commands. The `Parameters` section of a command's docstring is the help of its flags.
"""
