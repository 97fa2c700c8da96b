"""Follow Python: which code runs, and what state it can reach."""
