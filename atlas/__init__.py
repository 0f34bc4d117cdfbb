"""Makes docs/atlas.md and the pages beside it, with nothing but ledgerprobe's own commands. `make atlas` runs it."""
