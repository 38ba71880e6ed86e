"""This module declares every private name of PyTorch that kernelext reads or patches.

The names are grouped by what a user loses without them. kernelext/backends/hooks.py explains how
they are declared and used.
"""

from kernelext.backends.hooks import Hooks
from kernelext.model import Finding

HOOKS = Hooks("torch")
__getattr__ = HOOKS.get
_declare = HOOKS.declare

BASICS = _declare(
    "PyTorch cells can't be inspected",
    "torch: unsafe_view=ops.aten._unsafe_view read_scalar=ops.aten._local_scalar_dense.default",
    "torch._C: _DisableAutocast _dispatch_has_kernel DispatchKey _set_grad_enabled",
    "torch._library.fake_class_registry: FakeScriptObject",
    "torch._ops: OpOverload OpOverloadPacket HigherOrderOperator",
    "torch._subclasses.fake_tensor: FakeTensor FakeTensorMode",
    "torch.amp: _enter_autocast _exit_autocast",
    "torch.autograd.grad_mode: _enter_inference_mode",
    "torch.library: _scoped_library",
    "torch.utils._python_dispatch: TorchDispatchMode _disable_current_modes",
    "torch.utils._pytree: tree_flatten tree_leaves tree_map tree_map_only tree_unflatten",
)
SPARSE = _declare("Sparse tensors can't be read", "torch: Tensor._indices Tensor._values")

# Putting the notebook's state back.
TENSORS = _declare(
    "The tensors that a cell changes can't be put back",
    "torch: Tensor._version Tensor._is_view Tensor._backward_hooks UntypedStorage._cdata",
    "torch: Tensor._base Tensor._post_accumulate_grad_hooks",
    "torch._C: DisableTorchFunction",
    "torch._C._autograd: _unsafe_set_version_counter",
)
RETAINING = _declare(
    "A cell that reads a view or an earlier cell's result can't be inspected",
    "torch.autograd: _engine_run_backward",
)
SEEDS = _declare(
    "A seed that the cell sets before CUDA has started stays set",
    "torch.cuda: _lazy_seed_tracker _queued_calls",
    required=False,
)
PRINTING = _declare(
    "Print options that the cell sets stay set", "torch._tensor_str: PRINT_OPTS", required=False
)
OPTIONS = _declare(
    "Compiler options that the cell sets stay set",
    "torch.utils._config_module: ConfigModule._is_default",
    required=False,
)
IMPORTED_MODULES = _declare(
    "On an engine, Dynamo may take a notebook's module for the engine's own of the same name",
    "torch._dynamo.symbolic_convert: forget_imported_modules=_import_module.cache_clear",
    required=False,
)

# Tracing with Dynamo, in the notebook.
DYNAMO = _declare(
    "PyTorch cells can't be traced or compiled",
    "torch._C._dynamo.eval_frame: _debug_get_cache_entry_list reset_code",
    "torch._dynamo: dynamo_config=config callback_handler maybe_mark_dynamic",
    "torch._dynamo.config: disable recompile_limit accumulated_recompile_limit",
    "torch._dynamo.convert_frame: CatchErrorsWrapper.__call__ ConvertFrameAssert.__call__",
    "torch._dynamo.convert_frame: ConvertFrameAssert has_tensor_in_frame output_codes",
    "torch._dynamo.exc: ShortenTraceback TorchDynamoException Unsupported UserError",
    "torch._dynamo.resume_execution: TORCH_DYNAMO_RESUME_IN_PREFIX",
    "torch._dynamo.symbolic_convert: InstructionTranslatorBase.log_graph_break",
    "torch._dynamo.types: ConvertFrameReturn FrameAction FrameExecStrategy",
    "torch._dynamo.utils: CleanupHook.create",
)
USER_CACHES = _declare(
    "A cell can't be compiled apart from your own compilations",
    "torch._dynamo.config: automatic_dynamic_shapes specialize_float",
    "torch._dynamo.convert_frame: input_codes input_codes.add input_codes.seen",
    "torch._dynamo.pgo: _CODE_STATE",
    "torch._dynamo.utils: CleanupManager CleanupManager._remove_id",
)
COMPILE_ARGUMENTS = _declare(
    "The arguments of a `torch.compile` that the cell calls are ignored",
    "torch: _TorchCompileInductorWrapper",
    "torch._dynamo.convert_frame: CatchErrorsWrapper.__call__",
    "torch._dynamo.convert_frame: catch_errors_wrapper convert_frame_assert",
    "torch._dynamo.eval_frame: OptimizedModule _callback_from_stance _create_wrapped_callback",
    "torch._dynamo.external_utils: wrap_inline",
    "torch._dynamo.source: AttrSource",
    "torch._dynamo.symbolic_convert: InstructionTranslatorBase._load_attr",
    "torch._dynamo.variables.builder: VariableBuilder.wrap_module",
    "torch._dynamo.variables.functions: FunctoolsPartialVariable",
    "torch._dynamo.variables.functions: WrapperUserFunctionVariable.call_function",
    "torch._dynamo.variables.misc: DelayGraphBreakVariable",
    "torch._dynamo.variables.nn_module: UnspecializedNNModuleVariable.call_function",
    "torch._dynamo.variables.torch: TorchInGraphFunctionVariable.call_function",
    required=False,
)
ATTENTION_ORDER = _declare(
    "An order of attention kernels that the cell sets ends at a graph break",
    "torch._dynamo.variables.ctx_manager: SDPAKernelVariable.fn_name",
    "torch.nn: attention_module=attention",
    required=False,
)
NEW_GLOBALS = _declare(
    "A graph breaks where the cell reads a global variable that it has just created",
    "torch._dynamo.symbolic_convert: InstructionTranslatorBase._load_global",
    required=False,
)
GUARD_TIMING = _declare(
    "Dynamo spends time on measuring each graph's guards, only for its log",
    "torch._dynamo.guards: profile_guard_manager",
    required=False,
)
MODE_LINES = _declare(
    "An exported program, and entering `no_grad` or autocast, aren't linked to a line",
    "torch._dynamo.output_graph: OutputGraph.create_node SubgraphTracer.create_proxy",
    "torch._guards: TracingContext",
    required=False,
)
QUESTIONS = _declare(
    "`trace.on` doesn't notice that a library's code asked where a tensor is",
    "torch._dynamo.symbolic_convert: InstructionTranslatorBase._load_attr",
    "torch._guards: TracingContext",
    required=False,
)
OUTPUT_LABELS = _declare(
    "A graph's outputs aren't named after your variables",
    "torch._dynamo.symbolic_convert: InstructionTranslator InstructionTranslator.current_tx",
    required=False,
)
TRITON_WITHOUT_GPU = _declare(
    "A hand-written Triton kernel is traced only where a GPU is attached",
    "torch.utils._triton: has_triton",
    required=False,
)
WRITTEN_TRITON = _declare(
    "Hand-written Triton kernels can't be shown",
    "torch._higher_order_ops.triton_kernel_wrap: kernel_side_table",
)
TRANSFORMS = _declare(
    "Backward operations can't be linked to their forward ones",
    "torch._C: _current_autograd_node _current_graph_task_id",
    "torch.autograd: _get_sequence_nr",
    "torch.fx: Node._rename",
)
RUNNING = _declare(
    "A PyTorch cell can't run on a device of your choice",
    "torch._C._dynamo.eval_frame: set_code_exec_strategy",
    "torch._C._dynamo.eval_frame: Action=_FrameAction Strategy=_FrameExecStrategy",
    "torch._guards: TracingContext",
    "torch.utils._device: DeviceContext _device_constructors",
    "torch.utils.data.dataloader: next_batch=_BaseDataLoaderIter.__next__",
)
RUN_ON = _declare(
    "%%run_on can't compile a PyTorch cell",
    "torch: _TorchCompileInductorWrapper.__call__",
    "torch._dynamo.config: trace_numpy skip_nnmodule_hook_guards",
    "torch._inductor.config: fallback_random",
)
GUARDED = _declare(
    "A bad index or an integer division by zero in compiled code can end the notebook's kernel",
    "torch._inductor.async_compile: AsyncCompile.cpp_pybinding",
    required=False,
)

# Generating code with Inductor, and reading what it generates.
SETTINGS = _declare(
    "PyTorch's compiler settings can't be read",
    "torch._C: _get_sdp_priority_order _set_sdp_priority_order",
    "torch._functorch: functorch_config=config",
    "torch._inductor: inductor_config=config",
    "torch._inductor.runtime.cache_dir_utils: default_cache_dir",
    "torch.nn.attention: _cur_sdpa_kernel_backends",
)
INDUCTOR = _declare(
    "Inductor's stages and kernels can't be shown",
    "torch._dynamo.source: LocalSource",
    "torch._functorch.config: enable_autograd_cache force_non_lazy_backward_lowering",
    "torch._guards: TracingContext detect_fake_mode tracing",
    "torch._inductor.codegen.wrapper: PythonWrapperCodegen.define_user_defined_triton_kernel",
    "torch._inductor.compile_fx: compile_fx compile_fx_inner",
    "torch._inductor.config: fx_graph_cache fx_graph_remote_cache compile_threads trace.enabled",
    "torch._inductor.config: triton.cudagraphs cpp.vec_isa_ok",
    "torch._inductor.decomposition: select_decomp_table",
    "torch._inductor.dependencies: WeakDep",
    "torch._inductor.graph: GraphLowering.codegen",
    "torch._inductor.ir: Buffer ExternKernel IRNode MultiOutput UserDefinedTritonKernel",
    "torch._inductor.ir: ConcatKernel ShapeAsConstantBuffer",
    "torch._inductor.scheduler: Scheduler.codegen Scheduler.codegen_extern_call",
    "torch._inductor.scheduler: BaseSchedulerNode._debug_str_for_device",
    "torch._inductor.utils: IndentedBuffer.getvalue",
    "torch._inductor.virtualized: V",
)
CPP = _declare(
    "C++ kernels can't be shown", "torch._inductor.codegen.cpp: CppScheduling.define_kernel"
)
METAL = _declare(
    "Metal kernels can't be shown",
    "torch._inductor.codegen.mps: MetalScheduling.define_kernel MetalKernel DTYPE_TO_METAL",
    "torch.utils._ordered_set: OrderedSet",
)
TRITON = _declare(
    "Triton kernels can't be shown",
    "torch._inductor.codegen.triton: TritonScheduling.define_kernel",
    "torch._inductor.runtime.triton_helpers: set_driver_to_gpu",
    "torch._inductor.runtime.triton_heuristics: GridExpr AutotuneCache.create",
)
TEMPLATES = _declare(
    "Triton kernels can't be shown",
    "torch._inductor.choices: BaseConfigHeuristic.triton_config",
    "torch._inductor.codecache: PyCodeCache PyCodeCache.load",
    "torch._inductor.runtime.triton_helpers: get_backend_options",
    "torch._inductor.select_algorithm: AlgorithmSelectorCache.__call__",
    "torch._inductor.select_algorithm: ExternKernelCaller TritonTemplateCaller",
)
PTX = _declare(
    "A Triton kernel can't be compiled to its later stages",
    "torch._inductor.runtime.triton_heuristics: CachingAutotuner._create_compile_meta",
    "torch._inductor.runtime.triton_heuristics: CachingAutotuner._create_compile_options",
)
LINKS = _declare(
    "A kernel is linked to your code only as a whole, and not line by line",
    "torch._inductor.codegen.cpp: CppKernel._gen_reduction_prefix",
    "torch._inductor.graph: GraphLowering.run",
    "torch._inductor.ir: Loops.__post_init__ ExternKernel.__post_init__",
    "torch._inductor.loop_body: InterpreterShim.run_node",
    "torch._inductor.pattern_matcher: LoweringPatternEntry.apply GraphPatternEntry.apply",
    "torch._inductor.pattern_matcher: ReplacementPatternEntry.apply",
    "torch._inductor.scheduler: SchedulerNode.codegen",
    "torch._inductor.utils: DeferredLineBase DeferredLineBase._new_line IndentedBuffer.writeline",
    "torch._inductor.utils: IndentedBuffer.splice IndentedBuffer.getvaluewithlinemap",
    "torch._inductor.utils: IndentedBuffer.getrawvalue",
    "torch.fx: Graph.create_node Node.replace_all_uses_with",
    required=False,
)
REFUSALS = _declare(
    "A boundary between kernels doesn't quote Inductor's reason",
    "torch._inductor.scheduler: WhyNoFuse.__call__",
    required=False,
)
DESCRIPTIONS = _declare(
    "A buffer that leaves a graph at a graph break isn't listed as a boundary",
    "torch._functorch._aot_autograd.descriptors: PlainAOTOutput TangentAOTInput",
    "torch._functorch._aot_autograd.descriptors: PlainAOTInput GradAOTOutput",
    "torch._functorch._aot_autograd.descriptors: SubclassGetAttrAOTInput SubclassGetAttrAOTOutput",
    required=False,
)
PASSES = _declare(
    "Inductor's passes can't be shown",
    "torch._inductor.compile_fx: _recursive_pre_grad_passes _recursive_joint_graph_passes",
    "torch._inductor.compile_fx: _recursive_post_grad_passes",
    "torch._inductor.scheduler: Scheduler.fuse_nodes Scheduler.codegen",
    "torch.fx.passes.graph_transform_observer: GraphTransformObserver.__enter__",
    "torch.fx.passes.graph_transform_observer: GraphTransformObserver.__exit__",
)
EDITING = _declare(
    "A generated kernel can't be written out as cells",
    "torch._inductor.graph: GraphLowering.run_node GraphLowering.call_function",
    "torch._inductor.ir: ExternKernel.copy_input MutableBox ReinterpretView",
)
HEADERS = _declare(
    "The helper process precompiles torch's C++ headers again each time that it starts",
    "torch._inductor.codecache: _HEADER_DIR _HEADER_LOCK_DIR",
    "torch._inductor.cpu_vec_isa: VecISA.check_build _get_isa_dry_compile_fingerprint",
    required=False,
)
CUSTOM_OPERATORS = _declare(
    "A graph with a custom operator can't be lowered",
    "torch._inductor.fx_passes.post_grad: decompose_auto_functionalized",
    "torch._library.utils: lookup_op",
)

# Running a cell as on its target, and generating code for a device that isn't attached.
STAND_INS = _declare(
    "PyTorch cells can't be traced",
    "torch: _make_wrapper_subclass=Tensor._make_wrapper_subclass",
    "torch: Tensor._post_accumulate_grad_hooks",
    "torch: to_copy=ops.aten._to_copy.default pin_memory=ops.aten._pin_memory.default",
    "torch: unscale=ops.aten._amp_foreach_non_finite_check_and_unscale_.default",
    "torch._C: _DisableTorchDispatch _PreserveDispatchKeyGuard _TorchDispatchModeKey _has_storage",
    "torch._C: _set_meta_in_tls_dispatch_include _set_throw_on_mutable_data_ptr",
    "torch._C: _only_lift_cpu_tensors _set_only_lift_cpu_tensors _set_conj _set_neg",
    "torch._C: _get_dispatch_mode _set_dispatch_mode _unset_dispatch_mode",
    "torch._C: _dispatch_has_kernel_for_dispatch_key",
    "torch._C: _dispatch_has_computed_kernel_for_dispatch_key",
    "torch._decomp: decomposition_table",
    "torch._higher_order_ops.cond: CondOp.__call__",
    "torch._higher_order_ops.while_loop: WhileLoopOp.__call__",
    "torch._subclasses.fake_tensor: DataDependent=DataDependentOutputException",
    "torch._subclasses.fake_tensor: DynamicOutputShape=DynamicOutputShapeException",
    "torch._subclasses.fake_tensor: UnsupportedOperator=UnsupportedOperatorException",
    "torch.utils._python_dispatch: TorchDispatchMode._should_skip_dynamo",
    "torch.utils._python_dispatch: _get_current_dispatch_mode_stack",
)
METHODS = _declare(
    "PyTorch cells can't be traced",
    "torch: Tensor.numpy Tensor.tolist Tensor.__deepcopy__ UntypedStorage.from_buffer",
    "torch._tensor_str: _str _tensor_str",
)
AUTOCAST = _declare("Autocast can't be applied to the target", "torch: autocast.__init__")
PLACING = _declare(
    "A cell can't be traced as on its target",
    "torch._dynamo.convert_frame: ConvertFrameAssert.__call__",
    "torch._dynamo.utils: run_node",
    "torch.utils._device: _device_constructors",
)
ABSENT_DEVICE = _declare(
    "A cell can't be traced for a device that isn't attached",
    "torch._C._acc: DeviceGuard",
    "torch._C._autograd: DeviceType",
    "torch._ops: OpOverload",
)
CARD = _declare(
    "A cell can't be told about a GPU that isn't attached",
    "torch._dynamo.trace_rules: get_torch_obj_rule_map",
    "torch.backends.mps: mps_available=is_available mps_built=is_built",
    "torch.backends.mps: get_core_count is_macos_or_newer",
    "torch.cuda: cuda_available=is_available device_count current_device set_device synchronize",
    "torch.cuda: get_device_properties get_device_capability get_device_name is_bf16_supported",
    "torch.cuda: _exchange_device _maybe_exchange_device is_current_stream_capturing",
    "torch.cuda: get_rng_state set_rng_state reset_peak_memory_stats mem_get_info",
    "torch.cuda: Stream Event stream current_stream default_stream",
    "torch.cuda.nvtx: range_push range_pop",
    "torch.mps: mps_module_available=is_available mps_count=device_count",
    "torch.mps: mps_synchronize=synchronize mps_empty_cache=empty_cache",
    "torch.mps: mps_get_rng_state=get_rng_state mps_set_rng_state=set_rng_state",
    "torch.version: hip cuda",
)
ABSENT_INDUCTOR = _declare(
    "Kernels can't be generated for a device that isn't attached",
    "torch._functorch.config: graphsafe_rng_functionalization",
    "torch._functorch.partitioners: get_aten_target",
    "torch._inductor.config: shape_padding",
    "torch._inductor.fx_passes.joint_graph: UniformValueConstantFolder.run",
    "torch._inductor.graph: GraphLowering.constant_name",
    "torch.fx.experimental.proxy_tensor: unset_fake_temporarily",
)
ABSENT_GPU = _declare(
    "Triton kernels can't be generated without a GPU",
    "torch._dynamo.device_interface: CudaInterface.current_device CudaInterface.is_bf16_supported",
    "torch._dynamo.device_interface: CudaInterface.get_device_properties",
    "torch._dynamo.device_interface: CudaInterface.Worker.get_device_properties",
    "torch._inductor.scheduler: scheduler_has_triton=has_triton",
    "torch.utils._triton: triton_hash_with_backend",
)
OWN_OPERATORS = _declare(
    "A cell can't get the operators of a device that isn't attached",
    "torch: flash_attention=ops.aten._scaled_dot_product_flash_attention",
    "torch: cudnn_attention=ops.aten._scaled_dot_product_cudnn_attention",
    "torch: efficient_attention=ops.aten._scaled_dot_product_efficient_attention",
    "torch: math_attention=ops.aten._scaled_dot_product_attention_math",
    "torch: mps_attention=ops.aten._scaled_dot_product_attention_math_for_mps",
    "torch: cudnn_rnn=ops.aten._cudnn_rnn mps_lstm=ops.aten._lstm_mps",
    "torch: fused_rms_norm=ops.aten._fused_rms_norm.default",
    "torch._C: _conv_determine_backend_memory_format",
    "torch._prims_common: suggest_memory_format",
    "torch._subclasses.fake_tensor: run_fallback_kernel",
    "torch.nn: RNNBase.flatten_parameters",
)

# Showing a cell that uses torch.distributed, as one rank sees it.
GROUPS = _declare(
    "A cell can't be kept from talking to other ranks",
    "torch._C._distributed_c10d: _create_work_from_future _resolve_process_group",
    "torch._C._distributed_c10d: _register_process_group _unregister_process_group",
    "torch: ScriptObject._type functional_collectives=ops._c10d_functional",
    "torch.distributed.distributed_c10d: _process_group_name ProcessGroup._has_hooks",
)
MESHES = _declare(
    "A cell with DTensors can't be inspected",
    "torch.distributed.device_mesh: DeviceMesh.device_type",
    "torch.distributed.tensor._collective_utils: get_rank get_group_rank",
    "torch.distributed.tensor.debug: _clear_sharding_prop_cache",
    "torch.distributed.tensor._random: _rng_tracker",
)
_FULLY_SHARD = "torch.distributed.fsdp._fully_shard"
FSDP = _declare(
    "A model under `fully_shard` can't be inspected",
    "torch: UntypedStorage.data_ptr",
    "torch.distributed._composable_state: _module_state_mapping",
    "torch.distributed.fsdp: FullyShardedDataParallel",
    f"{_FULLY_SHARD}._fsdp_collectives: handle_for_collectives=_get_device_handle",
    f"{_FULLY_SHARD}._fsdp_init: handle_for_init=_get_device_handle",
    f"{_FULLY_SHARD}._fsdp_param: FSDPParam FSDPParam.to_unsharded alloc_storage free_storage",
    f"{_FULLY_SHARD}._fsdp_param_group: FSDPCommContext FSDPParamGroup",
    f"{_FULLY_SHARD}._fsdp_param_group: handle_for_group=_get_device_handle",
    f"{_FULLY_SHARD}._fsdp_state: FSDPState handle_for_state=_get_device_handle",
)
DDP = _declare(
    "A DistributedDataParallel can't be inspected",
    "torch.distributed: _compute_bucket_assignment_by_size _DEFAULT_FIRST_BUCKET_BYTES",
    "torch.distributed: _register_comm_hook Reducer._check_reducer_finalized",
    "torch.distributed: Reducer._rebuild_buckets Reducer._set_ddp_runtime_logging_sample_rate",
    "torch.distributed: Reducer._remove_autograd_hooks",
    "torch.nn.parallel: DistributedDataParallel._ddp_init_helper",
    "torch.nn.parallel: DistributedDataParallel._build_params_for_reducer",
    "torch.nn.parallel: DistributedDataParallel._get_ddp_logging_data",
)

# The other magics.
CHECK = _declare(
    "%%check can't check a PyTorch cell",
    "torch: Tensor._is_zerotensor",
    "torch._decomp: core_aten_decompositions",
    "torch._inductor.codecache: PyCodeCache",
    "torch._inductor.config: fallback_random",
    "torch.fx.graph_module: _format_import_block",
)
BENCH = _declare("%%bench can't compile a PyTorch cell", "torch._functorch.config: donated_buffer")
PROFILER = _declare(
    "PyTorch's kernels and memory can't be profiled",
    "torch._C._profiler: _RecordFunctionFast",
    "torch._inductor.codecache: PyCodeCache",
    "torch.autograd: _profiler_enabled",
    required=False,
)
RECOMPILES = _declare(
    "%%recompiles can't watch torch.compile",
    "torch._C._dynamo.eval_frame: _debug_get_cache_entry_list",
    "torch._dynamo.callback: CallbackTrigger callback_handler.install_callbacks",
    "torch._dynamo.convert_frame: _compile",
    "torch._dynamo.eval_frame: _callback_from_stance",
    "torch._dynamo.exc: FailOnRecompileLimitHit Unsupported UserError",
    "torch._dynamo.resume_execution: TORCH_DYNAMO_RESUME_IN_PREFIX",
    "torch._dynamo.symbolic_convert: InstructionTranslatorBase.log_graph_break",
    "torch._guards: CompileContext",
)
OPERATORS = _declare(
    "%op can't show PyTorch's operators",
    "torch._C: _AutoDispatchBelowAutograd _dispatch_dump _dispatch_get_all_op_names",
    "torch._C: _jit_get_schemas_for_operator",
    "torch._decomp: decomposition_table meta_table",
    "torch._inductor.lowering: lowerings",
    "torch._library.custom_ops: CustomOpDef _maybe_get_opdef",
    "torch._library.simple_registry: find_registered=singleton.find",
)
LAZY = _declare(
    "Cells can't run on lazy tensors",
    "torch: _from_functional_tensor _to_functional_tensor _is_functional_tensor _sync",
    "torch._C: _SetExcludeDispatchKeyGuard _dispatch_has_kernel_for_dispatch_key",
    "torch._C._lazy: _counter_names _counter_value _get_graph_hash _get_tensor_id _mark_step",
    "torch._C._lazy: _get_tensors_backend _get_tensors_text _sync_multi _wait_device_ops",
    "torch._C._lazy_ts_backend: _get_tensors_ts_device_data_node",
    "torch._lazy: mark_step sync_multi wait_device_ops ts_backend",
    "torch.nn: call_module=Module._call_impl",
    "torch.storage: _dtype_to_storage_type_map",
)

# These exist only on objects, so they can't be looked up. A test finds each in the module named.
INSTANCE_ATTRIBUTES = {
    "_active": "triton.runtime.driver",
    "_body": "torch._inductor.scheduler",
    "_boxed_call": "torch._functorch._aot_autograd.utils",
    "_buffers": "torch.nn.modules.module",
    "_comm_hooks": "torch.nn.parallel.distributed",
    "_config": "torch.utils._config_module",
    "_device_handle": f"{_FULLY_SHARD}._fsdp_state",
    "_dispatch_cache": "torch._ops",
    "_dynamo_source": "torch._dynamo.output_graph",
    "_dynamo_marked_constant": "torch._dynamo.decorators",
    "_enabled": "torch.amp.autocast_mode",
    "_is_param": "torch.nn.parameter",
    "_mode_key": "torch._subclasses.fake_tensor",
    "_op": "torch._ops",
    "_op_dk": "torch._ops",
    "_overloadname": "torch._ops",
    "_param_name_to_source": "torch._dynamo.output_graph",
    "_orig_mod": "torch._dynamo.eval_frame",
    "_schema": "torch._ops",
    "_sharded_param_data": f"{_FULLY_SHARD}._fsdp_param",
    "_unsharded_param": f"{_FULLY_SHARD}._fsdp_param",
    "_torchdynamo_orig_backend": "torch._dynamo.convert_frame",
    "_torchdynamo_orig_callable": "torch._dynamo.eval_frame",
    "_sequence_nr": "torch.autograd.graph",
    **dict.fromkeys(
        ("_abstract_fn", "_backward_fn", "_init_fn", "_opoverload"), "torch._library.custom_ops"
    ),
}


def missing_for_state() -> list[Finding]:
    """Return a finding for each part of the notebook's state that can't be put back."""
    return [finding for group in (SEEDS, PRINTING, OPTIONS) for finding in group.findings()]
