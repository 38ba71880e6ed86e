"""This module puts a primitive's page together."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax

from kernelext.backends.jax import devices as jax_devices
from kernelext.cell.program import from_call
from kernelext.cell.reach import Reach
from kernelext.cell.snapshot import untouched
from kernelext.features.op import source
from kernelext.features.op.jax import registry, samples, stages
from kernelext.model import Finding, Stage, Stages
from kernelext.model.op import Op
from kernelext.support import progress
from kernelext.support.errors import Unavailable
from kernelext.worker import helper

_NOT_STARTED = (
    "Lowering would start JAX's back ends, which fixes the device count. "
    "Run jax.devices() when you're ready for that, and open the page again."
)


def of_primitive(primitive: Any, namespace: Mapping[str, Any], run_users_code: bool) -> Op:
    name = primitive.name
    if registry.definition(primitive):
        return _with_sample(primitive, samples.find(primitive, ""), lazily=True)
    if not run_users_code:
        return _without_sample(primitive, f"For a sample call, run `%op {name}` in a cell.")
    variables = (key for key, value in namespace.items() if value is primitive and key[0] != "_")
    variable = next(variables, re.sub(r"\W", "_", name) + "_p")
    rules = tuple(source.functions(list(registry.registered(primitive).values())))
    reached = Reach.of(from_call(lambda *_: None, rules))  # its rules are the user's code
    with untouched(reached) as snapshot:
        snapshot.save_values()
        return _with_sample(primitive, samples.find(primitive, variable), lazily=False)


def _with_sample(primitive: Any, sample: samples.Sample | None, lazily: bool) -> Op:
    if sample is None:
        reason = f"No sample call of {primitive.name} was found. Give `%op` a call of your own."
        return _without_sample(primitive, reason)
    platform = default_platform()

    def compute(name: str) -> Stage:
        if name != "stablehlo" or jax_devices.is_started():
            return stages.compute(name, sample.function(), sample.shapes, platform)
        progress.step("Lowering in the helper process")
        request = (sample.call, bool(jax.config.jax_enable_x64))
        return helper.cached("kernelext.features.op.jax.stages:lower_sample", *request)

    page = build(primitive, compute if lazily else at_once(compute), sample.code, platform)
    if not page.doc:
        _document_by_sample(page, sample)
    return page


def _document_by_sample(page: Op, sample: samples.Sample) -> None:
    """Take the docstring of the function that the sample calls, as `lax.while_loop` for `while`."""
    called = re.match(r"(lax|jax|jnp)\.([\w.]+)\(", sample.call)
    if called and not re.search(r"bind$|^(nn\.|grad|jvp|vjp)", called[2]):
        module = {"lax": jax.lax, "jax": jax, "jnp": jax.numpy}[called[1]]
        function = functools.reduce(getattr, called[2].split("."), module)
        page.doc_of, page.doc = source.borrowed_doc([(called[0][:-1], function)])


def _without_sample(primitive: Any, reason: str) -> Op:
    def compute(name: str) -> Stage:
        raise Unavailable(reason)

    page = build(primitive, compute, None, default_platform())
    page.findings = (Finding("no_sample", None, reason),)
    return page


def default_platform() -> str:
    if not jax_devices.is_started():
        return "cpu"
    client = jax.devices()[0].client
    named = (name for name in ("cuda", "rocm") if name in client.platform_version.lower())
    return str(next(named, "cuda") if client.platform == "gpu" else client.platform)


def at_once(compute: Callable[[str], Stage]) -> Callable[[str], Stage]:
    """Compute every stage now, so the user's rules run inside the magic and only text is kept."""
    outcomes: dict[str, Stage | str] = {}
    for name in stages.NAMES:
        try:
            can_run = name != "stablehlo" or jax_devices.is_started()
            outcomes[name] = compute(name) if can_run else _NOT_STARTED
        except Unavailable as error:
            outcomes[name] = str(error)
    return functools.partial(_outcome, outcomes)


def _outcome(outcomes: dict[str, Stage | str], name: str) -> Stage:
    if isinstance(outcome := outcomes[name], str):
        raise Unavailable(outcome)
    return outcome


def build(primitive: Any, compute: Callable[[str], Stage], code: str | None, platform: str) -> Op:
    doc_of, doc = registry.documentation(primitive)
    return Op(
        primitive.name,
        "jax",
        jax.__version__,
        Stages(stages.NAMES, compute, ready=[compute("jaxpr")] if code else []),
        stages.captions(platform),
        registry.rules(primitive),
        doc,
        doc_of,
        _sample=code,
    )
