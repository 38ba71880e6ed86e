"""These modules record the operators that PyTorch runs with no compiler."""
