"""HTTP itself, whatever the API: connections, bodies, event streams, errors and keys."""
