"""One module for each kind of `Mixer`."""
