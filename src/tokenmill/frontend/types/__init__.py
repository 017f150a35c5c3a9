"""What callers pass in and get back, with the checks that need no model."""
