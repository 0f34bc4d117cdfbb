"""Follows each step: its segments, the paths they take, and which of them to observe."""
