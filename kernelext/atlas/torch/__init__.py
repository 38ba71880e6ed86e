"""Pages of PyTorch operators."""
