"""Recordings: from a file or an array to the windows that a speech model takes."""
