"""Holds the running requests, builds each step's arrays, and runs them on a backend."""
