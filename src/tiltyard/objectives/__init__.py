"""What the loop minimises."""
