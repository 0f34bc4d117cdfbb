"""What a step of a given size would cost, and whether it fits a GPU."""
