"""Sends a run over OpenTelemetry, as metrics and spans."""
