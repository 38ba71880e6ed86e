"""This module has XLA spend less time on the jitted functions that a test simply calls.

The tests call thousands of them, once each, to make inputs and expected values. Whatever is
compiled with `lower(...).compile()`, as kernelext compiles a cell, is compiled as it is for users.
"""

import sys
from pathlib import Path

import jax
from jax._src import compiler, pjit

_JAX = f"{Path(jax.__file__).parent}/"
_SAME_KERNELS = {"xla_backend_optimization_level": 0}  # only LLVM does less
_QUICKEST = dict(_SAME_KERNELS)
if jax.__version_info__ < (0, 11):  # which still has the older, quicker emitters
    _QUICKEST["xla_cpu_use_fusion_emitters"] = False


def install():
    # This function has returned by the time that XLA starts, so `%%recompiles` never meets ours.
    usual = compiler.get_compile_options

    def options(*arguments, env_options_overrides=None, **rest):
        if not env_options_overrides and (source := _source_of_callee(sys._getframe(1))):
            env_options_overrides = _QUICKEST if f" at {_JAX}" in source else _SAME_KERNELS
        return usual(*arguments, env_options_overrides=env_options_overrides, **rest)

    compiler.get_compile_options = options


def _source_of_callee(frame):
    """Say where the function is defined, if it is being compiled for a call on the CPU."""
    while frame and frame.f_code.co_filename.startswith(_JAX):
        if frame.f_code is pjit._pjit_call_impl_python.__code__ and jax.default_backend() == "cpu":
            jaxpr = frame.f_locals["jaxpr"]
            return getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_src_info
        frame = frame.f_back
    return None
