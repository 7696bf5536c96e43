"""The HTML report, drawn from run folders alone."""
