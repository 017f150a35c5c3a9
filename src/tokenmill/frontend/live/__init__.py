"""Weights that change while the engine runs, pauses, and sleep."""
