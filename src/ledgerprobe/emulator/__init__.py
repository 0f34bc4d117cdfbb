"""The emulated GPU: its native library, the GPUs that it can pose as, and the environment that puts a command on it."""
