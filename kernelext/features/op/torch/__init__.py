"""These modules make the pages of PyTorch operators."""
