"""What the ledgers of one run, or of two, add up to."""
