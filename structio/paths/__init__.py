"""The paths that a model's Python takes for other sizes and masks, which a file has to hold."""
