"""An engine in a process of its own, so that its steps never wait for the server's GIL."""
