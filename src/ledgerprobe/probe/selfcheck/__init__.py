"""The part of `ledgerprobe doctor` that runs in the engine's environment. It needs only torch."""
