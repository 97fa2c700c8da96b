"""Run a model once, to get a `Program` and all that it relied on."""
