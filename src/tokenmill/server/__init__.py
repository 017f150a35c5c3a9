"""The HTTP server, one module per API. Only the routes are public; these modules are not."""
