"""Python objects to tensors plus a `Structure`, and back."""
