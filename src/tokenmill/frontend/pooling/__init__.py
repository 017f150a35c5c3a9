"""Pooling models: preparing a request for the engine, and building its outputs."""
