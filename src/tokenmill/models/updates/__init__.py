"""From a trainer's tensors, or another checkpoint's, to those that a loaded model holds."""
