"""The wrapper, and its cache of variants."""
