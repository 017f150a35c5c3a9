"""Decides which positions of which requests each step computes, and in which KV cache blocks."""
