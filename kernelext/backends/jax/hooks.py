"""This module declares every private name of JAX that kernelext reads, and all that it patches."""

from kernelext.backends.hooks import Hooks

HOOKS = Hooks("jax")
__getattr__ = HOOKS.get

# No class has these, so they can't be looked up. Each is given with the module that sets it.
INSTANCE_ATTRIBUTES = {
    "_fun": "jax._src.pjit",
    "_jit_info": "jax._src.pjit",
    "_refs": "jax._src.core",
    "_cols_sorted": "jax.experimental.sparse.coo",
}

# A question about a device passes through these modules on its way from whoever asked it.
RELAYS = ("jax._src.xla_bridge", "kernelext.backends.hooks")
INSIDE = ("jax._src.", "jaxlib.")
_TPU_INFO = ("jax._src.pallas.mosaic.tpu_info", "jax._src.tpu_info")
# These ask for an array's value in order to test it. Other libraries ask to learn if it is traced.
TESTERS = ("numpy.", "chex.", "jax._src.public_test_util")
ASKS_FOR_THE_CELL = ("jax._src.cudnn.", *_TPU_INFO)
NEEDS_A_GENERATION = ("jax.experimental.pallas.", *_TPU_INFO)
DEVICE_PROPERTIES = (
    "Device.platform",
    "Device.device_kind",
    "Client.platform",
    "Client.platform_version",
)

DEVICES = HOOKS.declare(
    "JAX's devices can't be listed",
    "jax._src.xla_bridge: backends backends_are_initialized _backend_factories",
)
# jax.extend has some of these, but on jax 0.12 importing it makes the user's functions recompile.
JAXPRS = HOOKS.declare(
    "A jaxpr can't be read",
    "jax._src.core: Var DropVar Literal jaxprs_in_params",
    "jax._src.effects: ordered_effects",
)
STAGING = HOOKS.declare(
    "A JAX cell can't be traced",
    "jax._src.core: find_top_trace Tracer Tracer._trace",
    "jax._src.config: pgle_profiling_runs",
    "jax._src.mesh: get_concrete_mesh",
    "jax: set_mesh",
    "jax.sharding: sharding_set_mesh=set_mesh",
)
TRACE_CACHES = HOOKS.declare(
    "This cell's traces stay in JAX's caches, where they can push out your own",
    "jax._src.interpreters.partial_eval: trace_to_jaxpr",
    "jax._src.pjit: _infer_params_cached",
    "jax._src.util: weakref_lru_cache",
    required=False,
)
CONSTANTS = HOOKS.declare(
    "A NumPy array that the cell changes in place has just one value wherever it is used",
    "jax._src.dtypes: canonicalize_value",
    required=False,
)
CAUGHT = HOOKS.declare(
    "A cell that catches the error for an array with no value takes that path unnoticed",
    "jax._src.errors: new_error=_JAXErrorMixin.__init__",
    required=False,
)
APART = HOOKS.declare(
    "An interrupt doesn't stop XLA's compiler",
    "jax._src.compiler: backend_compile_and_load",
    "jax._src.interpreters.mlir: module_to_bytecode",
    "jax._src.lib: CompileOptions=xla_client.CompileOptions DeviceList=xla_client.DeviceList",
    required=False,
)
FLAX = HOOKS.declare(
    "A traced cell can't change a Flax object that was made outside it",
    "jax.extend.core: get_opaque_trace_state",
    required=False,
)
AS_TARGET = HOOKS.declare(
    "A cell that asks for its device sees this machine's, and not the target",
    "jax._src.xla_bridge: get_backend _get_backend_uncached local_devices",
    "jaxlib._jax: Device Device.__repr__ Device.__str__ Device.memory_stats",
    f"jaxlib._jax: {' '.join(DEVICE_PROPERTIES)}",
    "jax._src.export._export: default_export_platform",
    "jax._src.cudnn.fused_attention_stablehlo: check_cudnn_version cuda_versions",
    required=False,
)
JIT_OPTIONS = HOOKS.declare(
    "A jitted function with compiler_options can't be traced",
    "jax._src.interpreters.partial_eval: custom_staging_rules",
    "jax._src.pjit: jit_p",
    required=False,
)
SYMBOLS = HOOKS.declare(
    "--dynamic can't be used",
    "jax._src.core: evaluate_shape",
    "jax._src.export.shape_poly: _DimExpr.__eq__",
)
EXPORTED_HLO = HOOKS.declare(
    "An exported function's FLOPs aren't counted",
    "jaxlib._jax: mlir_module_to_xla_computation=mlir.mlir_module_to_xla_computation",
    required=False,
)
SPARSE_GROWTH = HOOKS.declare(
    "Sparse arrays whose stored values multiply aren't reported",
    "jax.experimental.sparse: JAXSparse.__init__",
    required=False,
)
TRACER_TEXT = HOOKS.declare(
    "%%run_on can't tell whether the cell prints an array, and works only with --eager",
    "jax._src.interpreters.partial_eval: DynamicJaxprTracer.__str__ DynamicJaxprTracer.__repr__"
    " DynamicJaxprTracer.__format__",
)
LOOKS = HOOKS.declare(
    "A traced cell can't look at a Pallas kernel's values",
    "jax._src.core: eval_context",
    "jax._src.interpreters.partial_eval: DynamicJaxprTracer JaxprStackFrame.get_eqns",
    required=False,
)
PALLAS = HOOKS.declare(
    "A Pallas kernel can't be run in Pallas's interpreter",
    "jax._src.pallas.pallas_call: pallas_call_p",
    "jax._src.pallas.hlo_interpreter: pallas_call_hlo_interpret",
)
KERNEL_LINES = HOOKS.declare(
    "A fault in a backward pass's Pallas kernel is put at the line of the forward call",
    "jax._src.pallas.pallas_call: trace_kernel=_trace_kernel_to_jaxpr",
    "jax._src.source_info_util: source_state=_source_info_context new_source_info",
    required=False,
)
DISCHARGE = HOOKS.declare(
    "There is no `discharged` stage", "jax._src.state.discharge: discharge_state"
)
SETTINGS = HOOKS.declare(
    "XLA's stages and kernels can't be shown", "jax._src.config: config_states"
)
CALLBACK_CLIENT = HOOKS.declare(
    "A print or a callback can't be lowered for an absent device",
    "jax.interpreters.mlir: ModuleContext.get_backend",
    required=False,
)
OUTPUT_SHARDINGS = HOOKS.declare(
    "The `hlo` stage doesn't say how the outputs are sharded",
    "jax._src.sharding_impls: parse_flatten_op_sharding",
    required=False,
)
OTHER_DEVICES = HOOKS.declare(
    "XLA can't compile for other devices than the cell's own",
    "jax._src.compiler: get_compile_options",
    "jax._src.lib: DeviceList=xla_client.DeviceList",
)
MLIR = HOOKS.declare(
    "StableHLO can't be parsed, to list its library calls and Pallas kernels or to compile it",
    "jaxlib.mlir.ir: Module SymbolTable WalkResult RankedTensorType ComplexType",
    "jaxlib.mlir.passmanager: PassManager",
    "jax._src.interpreters.mlir: refine_polymorphic_shapes",
    "jax._src.lib: register_tpu=tpu.register_dialect",
    "jax._src.lib: register_mosaic_gpu=mosaic_gpu_dialect.register_dialect",
)
TRITON_IR = HOOKS.declare(
    "A kernel of Pallas's Triton back end can't be shown",
    "jax._src.lib.triton: register_triton=dialect.register_dialect",
    until="0.11",  # jax 0.12.2 has no such back end
)
RECOMPILES = HOOKS.declare(
    "%%recompiles can't watch JAX",
    "jax._src.config: trace_context trace_context_names",
    "jax._src.core: shaped_abstractify",
    "jax._src.dispatch: JAXPR_TRACE_EVENT JAXPR_TO_MLIR_MODULE_EVENT BACKEND_COMPILE_EVENT",
    "jax._src.lib: parse_arguments=jax_jit.parse_arguments",
    "jax._src.tree_util: tracing_registry",
    "jax._src.pjit: pjit_file=__file__ traced_keys=_infer_params_cached.cache_keys",
    "jax._src.pjit: lowered_keys=_pjit_lower.cache_keys",
    # These functions are recognized by name on the stack.
    "jax._src.pjit: _pjit_linearize _pjit_jvp _pjit_batcher _pjit_transpose_fancy",
    "jax._src.pjit: _pjit_call_impl_python jit_trace jit_lower",
)
RULES = HOOKS.declare(
    "%op can't read JAX's rules",
    "jax._src.interpreters.ad: primitive_jvps primitive_linearizations",
    "jax._src.interpreters.ad: primitive_transposes fancy_transposes",
    "jax._src.interpreters.batching: fancy_primitive_batchers",
    "jax._src.interpreters.mlir: _lowerings _platform_specific_lowerings",
    "jax._src.state.discharge: _discharge_rules",
)
