"""Requests: what each took of the work, and where its time went."""
