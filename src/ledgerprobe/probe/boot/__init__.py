"""Put on PYTHONPATH by the launcher, so it must hold nothing but sitecustomize."""
