"""This module runs in the helper process, and has torchgen write an operator's lazy-tensor C++."""

# mypy: disable-error-code="import-untyped"

import textwrap
from typing import Any

import yaml
from torchgen import gen, model
from torchgen.api import dispatcher, lazy
from torchgen.api.types import BaseCppType
from torchgen.context import native_function_manager
from torchgen.dest import lazy_ir

from kernelext.backends.torch import native_functions
from kernelext.support.errors import Unavailable, first_line

# The names that the TorchScript back end uses.
_NATIVE_FUNCTION: dict[str, Any] = {
    "class_method_name": "LazyNativeFunctions",
    "tensor_class": "torch::lazy::LazyTensor",
    "gen_forced_fallback_code": False,
    "backend_namespace": "torch::lazy",
    "get_tensorlist": "GetTensorList",
    "get_tensor_or_wrap_number": "GetLtcTensorOrCreateForWrappedNumber",
    "try_get_tensor": "TryGetLtcTensor",
    "metrics_counter": 'TORCH_LAZY_FN_COUNTER("lazy::")',
    "create_tensor": "LazyTensor::Create",
    "create_from_first_tensor": False,
    "create_aten_from_ltc_tensor": "torch::lazy::CreateAtenFromLtcTensor",
    "tuple_aten_from_ltc_tensors": "torch::lazy::TupleAtenFromLtcTensors",
    "lazy_tensor_ptr": "LazyTensorPtr",
    "get_device_fn": "torch::lazy::GetBackendDevice",
}
_BY_META = "// None is needed: the native function calls the operator's meta kernel."


def generate(schema: str) -> str:
    """Return the C++ for a schema, written as the dispatcher has it, with its namespace."""
    lazy.setValueT(BaseCppType("torch::lazy", "Value"))
    try:
        function = _native_function(schema)
        metadata = model.BackendMetadata(dispatcher.name(function.func), False, "torch::lazy")
        kernels = {function.func.name: metadata}
        index = model.BackendIndex(model.DispatchKey.Lazy, False, False, True, kernels)
        with native_function_manager(function):
            node = lazy.LazyIrSchema(function.func, symint=False)
            if function.namespace != "aten":
                qualified = f"{function.namespace}::{node.base_name}"
                node.opkind = f'c10::Symbol::fromQualString("{qualified}")'
            [declared] = lazy_ir.GenTSLazyIR(index, "TorchScript", "TsNode", True).gen(node)
    except Exception as error:
        message = f"torchgen can't write a node for this signature. {_why(error)}"
        raise Unavailable(message) from None
    shapes = lazy_ir.GenLazyShapeInferenceDefinition(index, _NATIVE_FUNCTION["tensor_class"])
    native = lazy_ir.GenLazyNativeFuncDefinition(backend_index=index, **_NATIVE_FUNCTION)
    sections = {
        "The IR node": declared,
        "The native function, which records that node": _part(native, function),
        "Shape inference, which a back end must define": _part(shapes, function) or _BY_META,
    }
    return "\n\n".join(f"// {title}\n{_tidy(text)}" for title, text in sections.items())


def _native_function(schema: str) -> Any:
    """Parse one entry of native_functions.yaml. The whole file would take seconds."""
    namespace, _, rest = schema.partition("::")
    text = namespace == "aten" and native_functions.entries().get(rest.partition("(")[0])
    entry = yaml.safe_load(text)[0] if text else {"func": schema}
    tags = gen.parse_tags_yaml(str(native_functions.folder() / "tags.yaml"))
    return model.NativeFunction.from_yaml(entry, model.Location("schema", 1), tags)[0]


def _part(generator: Any, function: Any) -> str:
    try:
        return "".join(generator(function))
    except Exception as error:  # the node stands without it
        return f"// torchgen can't write this for such a signature. {_why(error)}"


def _why(error: Exception) -> str:
    return first_line(error).removeprefix("AssertionError: ")


def _tidy(text: str) -> str:
    """Remove the blank lines and the stray indentation that torchgen's templates leave."""
    lines = [line.rstrip() for line in textwrap.dedent(text).strip().split("\n")]
    if lines[0].startswith("class "):
        pairs = zip(lines, [*lines[1:], ""], strict=True)
        return "\n".join(line for line, following in pairs if line or following)
    depth, indented = 0, []
    for line in filter(None, map(str.strip, lines)):
        indented.append("  " * (depth - line.startswith("}")) + line)
        depth += sum(map(line.count, "({")) - sum(map(line.count, ")}"))
    return "\n".join(indented)
