"""One module for each kind of `FeedForward`."""
