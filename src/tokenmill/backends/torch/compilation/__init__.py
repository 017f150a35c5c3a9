"""`torch.compile` for serving: traced once, split at attention, cached, and captured."""
