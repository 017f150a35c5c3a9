"""Downloading from the hubs, and the models in their caches."""
