"""Starts an engine on the emulated GPU from a config alone, for `emulate`."""
