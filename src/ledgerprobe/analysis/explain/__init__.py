"""What `explain` shows: one step's launches, each with its operands and the code that made it."""
