"""Delivers OTLP requests to a collector."""
