"""Watches one run of a segment, and notes every launch with its operands."""
