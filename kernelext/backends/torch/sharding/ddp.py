"""This module gives each DistributedDataParallel a reducer of its own for one inspection.

The reducer is torch's C++ object that averages gradients in buckets. The notebook's is tied to the
real parameters, and has state that couldn't be put back.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from kernelext.backends.torch import costs, hooks
from kernelext.backends.torch.ledger import Ledger
from kernelext.cell.reach import Reach

_TIMED_STEPS = 10  # the reducer times its first steps, with events that need the real card
_ORDER = (
    "DDP settles its buckets in its second step, by the order in which the gradients arrive. These "
    "are a later step's buckets if they arrive in reverse order. Their total is exact."
)
_UNUSED = (
    "Some parameters of `{}` got no gradient, so DDP never sends their buckets, and a real run "
    "would raise in its next step. Pass `find_unused_parameters=True`."
)
_STATIC = "Some parameters of `{}` got no gradient, so their buckets aren't shown."


class _Settled:
    """This is a reducer, and its logger, once the first steps are over."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        is_early = name in ("_rebuild_buckets", "set_runtime_stats_and_log")
        return (lambda: False) if is_early else getattr(self._inner, name)


@contextlib.contextmanager
def running(
    reach: Reach,
    mode: Any,
    ledger: Ledger,
    note: Callable[[str, str], None],
    is_cut_short: Callable[[], bool],
) -> Iterator[None]:
    """Use this inside a snapshot, with the cell's dispatch mode on. `note` makes a finding."""
    labels = {id(found.value): found.label for found in reach.objects.values()}

    def build(original: Any, ddp: Any, parameters: list[Any], sparse: Any, *args: Any) -> None:
        # Every stand-in is on the first card, and a second stream would need the real one.
        ddp.device_ids, ddp.use_side_stream_for_tensor_copies = ddp.device_ids and [0], False
        buckets, made = _buckets(ddp, parameters, sparse, note), list[Any]()
        assigned = {"_compute_bucket_assignment_by_size": lambda *_: buckets}
        with (
            hooks.DDP.replacing(assigned),
            mode.watched_by(lambda op, args, kwargs, result: made.extend(costs.tensors(result))),
        ):
            original(ddp, parameters, sparse, *args)
        stack.callback(ddp.reducer._remove_autograd_hooks)  # a traceback may keep it alive
        ledger.keep(made, "gradients", f"{labels.get(id(ddp), 'DDP')}'s buckets")
        ddp.reducer._set_ddp_runtime_logging_sample_rate(2**31 - 1)
        for _ in range(_TIMED_STEPS):
            with contextlib.suppress(RuntimeError):  # it has counted the step by then
                ddp.reducer.prepare_for_forward()
        ddp.reducer, ddp.logger = _Settled(ddp.reducer), _Settled(ddp.logger)

    with (
        contextlib.ExitStack() as stack,
        hooks.DDP.wrapping({"DistributedDataParallel._ddp_init_helper": build}),
    ):
        models = [(ddp, ddp.static_graph) for ddp in reach.instances(DistributedDataParallel)]
        for ddp, is_static in models:
            ddp._ddp_init_helper(*ddp._build_params_for_reducer(), {}, is_static)
            ddp.static_graph = False  # which differs from the plain way only in its first step
            for hook, state in ddp._comm_hooks:
                hooks._register_comm_hook(ddp.reducer._inner, state, hook)
        yield
        for ddp, is_static in () if is_cut_short() else models:
            try:
                ddp.reducer._check_reducer_finalized()
            except RuntimeError:
                kind, message = ("incomplete", _STATIC) if is_static else ("unsupported", _UNUSED)
                note(kind, message.format(labels[id(ddp)]))


def _buckets(
    ddp: Any, parameters: list[Any], sparse: Any, note: Callable[[str, str], None]
) -> tuple[list[list[int]], list[int]]:
    """Return the parameters' places in each of a later step's buckets, and each one's limit.

    The last to be sent comes first, as DDP expects.
    """
    logged = ddp._get_ddp_logging_data() if ddp.logger else {}
    if settled := logged.get("rebuilt_per_bucket_param_indices"):
        buckets = [[*map(int, each.split())] for each in settled.split(",")][::-1]
        return buckets, [sys.maxsize] * len(buckets)
    first = [hooks._DEFAULT_FIRST_BUCKET_BYTES] * ddp.bucket_bytes_cap_default
    limits = getattr(ddp, "bucket_bytes_cap_list", None) or [*first, ddp.bucket_bytes_cap]
    if ddp.find_unused_parameters and not ddp.static_graph:  # it then keeps its first buckets
        return hooks._compute_bucket_assignment_by_size(parameters, limits, sparse)
    order = list(range(len(parameters)))[::-1]
    buckets, limits = hooks._compute_bucket_assignment_by_size(
        parameters[::-1], limits, sparse, order
    )
    if len(buckets) > 1:
        note("approximate", _ORDER)
    return buckets[::-1], limits[::-1]
