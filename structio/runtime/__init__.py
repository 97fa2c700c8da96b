"""The wrapper, its cache of variants, batching, buckets and archives."""
