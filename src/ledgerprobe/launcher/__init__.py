"""Starts engines under the probe, and follows what they write."""
