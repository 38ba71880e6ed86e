"""These modules observe `torch.compile` for `%%recompiles`."""
