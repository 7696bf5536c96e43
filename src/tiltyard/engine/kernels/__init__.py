"""Hand-written arithmetic for the lean decoder: its layers with their backward passes, and a CPU's matrix products."""
