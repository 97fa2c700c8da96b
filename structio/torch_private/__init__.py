"""Every use of torch's private APIs, by topic. `tests/torch_private/` pins each assumption."""
