"""A compiled model in one file. `docs/saving.md` describes the format."""
