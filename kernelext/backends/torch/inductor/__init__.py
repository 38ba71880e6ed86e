"""Inductor's stages and kernels for Dynamo's graphs.

`package` and `recipe` run in the notebook. `generate`, and all that patches Inductor, run in the
helper process.
"""
