"""Holds what a live rank was seen to launch against its own weights, layers and caches. No model family is known."""
