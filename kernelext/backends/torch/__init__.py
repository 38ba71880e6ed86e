"""The PyTorch back end traces a cell with Dynamo, and compiles it with Inductor."""
