"""Notice that a model has changed: its Python objects, and its weights."""
