"""Model families, written against `Ops`."""
