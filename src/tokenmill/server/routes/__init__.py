"""One module per API: from its request to the frontend, and from outputs to its reply."""
