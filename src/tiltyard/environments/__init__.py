"""Episodes of several turns: environments, their tools, and the sandbox for shell commands."""
