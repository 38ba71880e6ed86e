"""The JAX back end traces a cell to a jaxpr, and compiles that with XLA."""
