"""These modules observe `jax.jit` for `%%recompiles`."""
