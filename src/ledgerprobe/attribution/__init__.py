"""Pure functions from launches to layers, terms, bytes and FLOPs."""
