"""JSON documents, which docs/schema.json describes."""
