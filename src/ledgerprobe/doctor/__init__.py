"""Checks an installation, and holds the probe's figures against other tools'."""
