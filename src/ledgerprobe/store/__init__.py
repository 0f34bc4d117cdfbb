"""The run directory. The writer needs only the standard library, since it loads inside engines."""
