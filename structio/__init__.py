"""Run unmodified PyTorch models on compiled runtimes."""
