"""`budget` and `size`, and the options that they share."""
