"""Turns the windows of `--kernel-timing` into sums, outside the engine's process."""
