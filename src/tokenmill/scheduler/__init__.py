"""Who computes which positions in each step, and in which cache blocks."""
