"""Keeps a ledger up to date while its run grows."""
