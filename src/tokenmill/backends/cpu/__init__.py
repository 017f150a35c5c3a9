"""Native kernels. A model's `forward` is recorded once, and each step replays it in one call."""
