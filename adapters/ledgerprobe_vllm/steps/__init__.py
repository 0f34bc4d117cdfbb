"""Marks vLLM's steps, and tells their sizes and paths."""
