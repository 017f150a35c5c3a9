"""Attention. One launch fills the cache and divides the work, and the next ones attend."""
