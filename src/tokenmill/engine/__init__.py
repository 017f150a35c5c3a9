"""Start-up and the step loop."""
