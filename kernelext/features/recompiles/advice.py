"""These tables put each cause of a recompile into words, and give its usual fix."""

# The keys are values of `Change.what`, and {} is the name. Others read as "`x` changed dtype".
PHRASES = {
    "static value": "the static value of `{}` changed",
    "static object": "static `{}` is a new object, which is compared by identity",
    "structure": "`{}` changed pytree structure",
    "static field": "a static field of `{}` changed",
    "sharding": "`{}` changed device or sharding",
    "passing": "`{}` was passed another way",
    "function": "it is a new function object each time",
    "setting": "the setting `{}` changed",
    "option": "`jit` was given another `{}`",
    "unknown": "its arguments' types and JAX's settings are as before",
    "grad mode": "grad mode changed",
    "object": "`{}` is another object",
    "aliasing": "one tensor was passed in two places",
    "backend": "it was given another back end, mode or options",
    "freed": "an object that it was compiled for has been freed",
    "guard": "the guard `{}` failed",
}

_PAD = "Pad to a few fixed sizes."
_SETTING = "Set it once, before the first call."
FIXES = {
    "jax": {
        "shape": _PAD,
        "dtype": "Cast to one dtype before the call.",
        "weak type": "Python scalars are weakly typed: always pass `jnp.asarray(value, dtype)`.",
        "static value": "Unless it decides a shape or a branch, don't make it static.",
        "static object": "Reuse one object, or give its class `__eq__` and `__hash__`.",
        "structure": "Keep the keys, lengths and static fields the same in every call.",
        "static field": "Each value compiles once, as for `train()` and `eval()`. If it takes "
        "many, make it an array.",
        "sharding": "Place it with `jax.device_put` before the first call, the same way each time.",
        "passing": "Pass it the same way in every call.",
        "function": "Define and `jit` it once, and pass what varies as arguments.",
        "setting": _SETTING,
        "option": "Call `jax.jit` once, and reuse the result.",
        "unknown": "Look for cleared caches, or arrays with another layout.",
    },
    "torch": {
        "shape": "Use `torch.compile(dynamic=True)` or `mark_dynamic`, or pad to fixed sizes. "
        "Sizes 0 and 1, and each rank, still compile apart.",
        "dtype": "Cast to one dtype before the call.",
        "stride": "Call `.contiguous()` on it first.",
        "requires_grad": "Give it the same `requires_grad` in every call.",
        "dispatch keys": "Keep its device, autocast and inference mode the same in every call.",
        "grad mode": "Once for training and once for evaluation is normal. Else warm up in the "
        "mode that you run in.",
        "number": "If it keeps changing, make it a tensor.",
        "value": "Each value compiles once. If it takes many, keep it out of the compiled code.",
        "flag": "Each value compiles once, as for `train()` and `eval()`. Warm up with both.",
        "length": "Keep its length fixed, or stack it into one tensor.",
        "type": "Pass the same type in every call.",
        "object": "Create it once, and reuse it.",
        "freed": "Create the module or function once, and keep it.",
        "aliasing": "Pass distinct tensors, or the same ones in every call.",
        "backend": "Call `torch.compile` once, and reuse the result.",
        "setting": _SETTING,
        "guard": "Keep what it tests the same, or move that code out of the compiled function.",
    },
}
OPERATIONS = "Keep shapes fixed by padding or masking, or do this step in NumPy."
CONTROL_FLOW = "Define its body once, or put the call inside a jitted function."
