"""This module has XLA spend less time on JAX's own functions, when they are called eagerly.

The tests call thousands of them, once each, to make small inputs and expected values. A function
that a test or kernelext gives to `jax.jit` is still compiled as it is for users.
"""

import sys
from pathlib import Path

import jax
from jax._src import compiler, pjit

_JAX = f"{Path(jax.__file__).parent}/"
_QUICK = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # which still has the older, quicker emitters
    _QUICK["xla_cpu_use_fusion_emitters"] = False


def install():
    # This function has returned by the time that XLA starts, so `%%recompiles` never meets ours.
    usual = compiler.get_compile_options

    def options(*arguments, env_options_overrides=None, **rest):
        if not env_options_overrides and _is_jaxs_own(sys._getframe(1)):
            env_options_overrides = _QUICK
        return usual(*arguments, env_options_overrides=env_options_overrides, **rest)

    compiler.get_compile_options = options


def _is_jaxs_own(frame):
    while frame and frame.f_code.co_filename.startswith(_JAX):
        if frame.f_code is pjit._pjit_call_impl_python.__code__:
            jaxpr = frame.f_locals["jaxpr"]
            source = getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_src_info
            return f" at {_JAX}" in source and jax.default_backend() == "cpu"
        frame = frame.f_back
    return False
