"""Pages of JAX primitives."""
