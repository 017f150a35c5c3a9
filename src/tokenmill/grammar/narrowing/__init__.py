"""From any JSON schema to one that llguidance enforces, and that accepts no more."""
