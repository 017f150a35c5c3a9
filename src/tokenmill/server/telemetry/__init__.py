"""Prometheus metrics, OpenTelemetry traces and the status line in the log."""
