"""Readers of other tools' recordings, which turn them into runs."""
