"""The gates: pass-or-fail tests of a challenger's behaviour, of its lead over the king, and of its files."""
