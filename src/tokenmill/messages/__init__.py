"""The typed messages between layers. They hold plain data, so they can cross processes."""
