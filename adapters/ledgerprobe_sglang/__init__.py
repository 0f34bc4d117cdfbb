"""ledgerprobe's adapter for SGLang. It has only a profile, for reading traces, and records no live run."""
