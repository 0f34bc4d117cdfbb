"""Follows vLLM's compile cache during start-up."""
