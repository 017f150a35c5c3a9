"""The server's process: its port, TLS, signals, memory, start-up and shutdown."""
