"""Executors: they send step plans to the workers, and bring the results back."""
