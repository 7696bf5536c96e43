"""The fast path of encoders on a CPU: no padding, and products, attention and dropout in C."""
