"""Follow tensors: each operation, view, write and read of a value."""
