"""Launches, programs, steps and figures as plain data, and their arithmetic."""
