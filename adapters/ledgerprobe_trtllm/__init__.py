"""ledgerprobe's adapter for TensorRT-LLM. Importing it does nothing."""
