"""What runs inside the engine. It imports only the standard library and torch."""
