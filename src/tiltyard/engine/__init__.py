"""Log-probabilities of prefix trees, and sampling."""
