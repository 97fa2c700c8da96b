"""What the options put between the caller and the engine: buckets and batching."""
