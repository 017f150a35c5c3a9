"""Frozen settings: what the user asked for (`args`) and what start-up made of it (`sections`)."""
