"""Follow sizes and numbers that vary, so that one trace serves them all."""
