"""What one run's ledgers add up to."""
