"""The HTTP server. Only the routes are public; these modules are not."""
