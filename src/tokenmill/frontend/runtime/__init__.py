"""Runs prepared requests on the engine: admission, stepping, aborts and observers."""
