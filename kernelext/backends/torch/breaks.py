"""This module says in plain words why Dynamo broke a graph, and what to do about it."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelext.backends.torch.compile_arguments import CACHED, is_boundary
from kernelext.support.users_code import is_shown, package_of


class Break(NamedTuple):
    cause: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}".strip()


READS = "This reads a tensor's value into Python, as `.item()` does, which a graph can't do."
RAISES = "This raises an exception, and the compiled code doesn't catch it."
_OUTSIDE = "Call it outside the compiled code."
_IN_TRAINING = (
    "That is usual in a training step. For one graph, compile just the model and its loss."
)
_OPTIMIZER = Break("The optimizer's work is kept apart from the graph around it.", _IN_TRAINING)
_USUAL_CALLS = re.compile(r"Tensor\.backward|autograd\.(backward|grad)\b|`(Optimizer|GradScaler)\.")
_EXCHANGING = Break("FSDP and DDP do their work outside the compiled graphs.")
_EXCHANGES = re.compile(r"/torch/(distributed/fsdp/|nn/parallel/distributed)|_inside_ddp_forward")
_USUAL_FILES = re.compile(r"/torch/(optim/|amp/grad_scaler)|/transformers/generation/")
# The first pattern that matches Dynamo's headline and explanation gives the words, and fills them.
_KNOWN = {
    r"Data-dependent branch|Data-dependent jump": Break(
        "Python branches on a tensor's value here, which a graph can't do.",
        "Choose with `torch.where` or `torch.cond`, or loop with `torch.while_loop`.",
    ),
    r"Data-dependent assert": Break(
        "This asserts something about a tensor's value, which a graph can't do.",
        "Use `torch._assert_async`, or assert outside the compiled code.",
    ),
    r"Tensor\.(item|tolist)\(|_local_scalar_dense": Break(
        READS, "Keep the value as a tensor, or read it outside the compiled code."
    ),
    r"Data dependent operator.*?`aten\.(\w+)": Break(
        "`{}` gives Python an answer that depends on a tensor's values, which a graph can't do.",
        "Compute the answer as a tensor, or ask outside the compiled code.",
    ),
    r"Dynamic shape operator.*?`aten\.nonzero": Break(
        "The shape of this result depends on a tensor's values, as with `x[mask]` or `nonzero`.",
        "Keep the shape fixed with `torch.where(mask, x, 0)`, or by multiplying by the mask.",
    ),
    r"Dynamic shape operator.*?`aten\.repeat_interleave": Break(
        "The shape of the result of `repeat_interleave` depends on a tensor's values.",
        "Pass its `output_size`.",
    ),
    r"Dynamic shape operator.*?`aten\._?([a-z_]+)": Break(
        "The shape of the result of `{}` depends on a tensor's values.",
        "Compute it outside the compiled code, or work with a fixed size and a mask.",
    ),
    r"builtin operator `print`": Break(
        "A graph can't print.", "Remove the `print`, or print outside the compiled code."
    ),
    r"logging\.Logger|`_warnings\.warn": Break(
        "A graph can't log or warn.", "Do that outside the compiled code."
    ),
    r"`(time\.\w+)": Break(
        "A graph can't read the clock with `{}`.", "Time the compiled call from outside."
    ),
    r"Tensor\.backward|autograd\.(?:backward|grad)\b": Break(
        "The backward pass is kept apart from the graph of the forward pass.", _IN_TRAINING
    ),
    r"`(?:Optimizer|GradScaler)\.": _OPTIMIZER,
    r"Call to `torch\._dynamo\.graph_break": Break(
        "`torch._dynamo.graph_break()` asks for a break here.", "Remove it to get one graph."
    ),
    r"`torch\.compiler\.disable\(\)`d": Break(
        "This calls a function that is marked with `torch.compiler.disable`, so it runs eagerly.",
        "Remove the mark to compile it.",
    ),
    r"RNN, GRU, or LSTM": Break(
        "torch.compile leaves an RNN, a GRU or an LSTM to run eagerly.",
        "No change is needed, as the code around it is still compiled.",
    ),
    r"nn\.Parameter\(\)` constructor": Break(
        "A graph can't create a parameter.", "Build the module before the compiled code runs."
    ),
    r"trace the (?:Python )?builtin `(?:<unknown module>\.|None\.)?([\w.]*\w)": Break(
        "`{}` isn't written in Python, so torch.compile can't see what it does.",
        f"{_OUTSIDE} If it computes on tensors, wrap it with `torch.library.custom_op`.",
    ),
    r"marked that the function `([\w.]+)`": Break("torch.compile never traces `{}`.", _OUTSIDE),
    r"trace builtin operator `(\w+)`": Break(
        "torch.compile can't trace Python's `{}` with these arguments.", _OUTSIDE
    ),
    r"^Observed exception": Break(RAISES),
}


def explain(error: Exception) -> Break:
    files = _files(error)
    if any("/torch/optim/" in name for name in files):
        return _OPTIMIZER
    if is_exchanging(error):
        return _EXCHANGING
    if CACHED in str(error):
        return Break(CACHED)
    if is_boundary(error):
        return Break("This call is compiled by itself, with its own arguments.")
    said = _said(error)
    found = _known(" ".join(said)) or Break(
        _quoted(*said), "If you can, move it out of the compiled code."
    )
    package = package_of(next(filter(is_shown, reversed(files)), ""))
    if package and found.fix and found.fix != _IN_TRAINING:
        setting = f"The line is in `{package}`, which may have a setting that avoids it."
        return Break(found.cause, f"{found.fix} {setting}")
    return found


def is_usual(error: Exception) -> bool:
    """Say whether every compiled training step or generation has this break."""
    is_in_one = any(map(_USUAL_FILES.search, _files(error))) or is_exchanging(error)
    return is_in_one or bool(_USUAL_CALLS.search(" ".join(_said(error))))


def is_exchanging(error: Exception) -> bool:
    """Say whether this break is in FSDP's or DDP's own code, and not in the model inside."""
    outside_dynamo = (name for name in reversed(_files(error)) if "/torch/_" not in name)
    return bool(_EXCHANGES.search(f"{next(outside_dynamo, '')} {_said(error)[1]}"))


def _files(error: Any) -> Sequence[str]:
    return [frame.filename for frame in getattr(error, "real_stack", None) or ()]


def _said(error: Exception) -> tuple[str, str]:
    """Return Dynamo's headline and explanation, without its hints and debugging context."""
    text = str(getattr(error, "msg", error)).strip()
    explanation = re.search(r"Explanation: (.*)", text)
    return text.partition("\n")[0], explanation[1] if explanation else ""


def _known(said: str) -> Break | None:
    for pattern, (cause, fix) in _KNOWN.items():
        if match := re.search(pattern, said):
            return Break(cause.format(*match.groups()), fix)
    return None


def _quoted(headline: str, explanation: str) -> str:
    """The two nearly always say the same, so only the fuller one is quoted."""
    parts = headline, explanation.split(" Reason: ")[-1]
    sentences = (re.split(r"(?:\.|(?<=\.`)) [A-Z]", part)[0] for part in parts)
    return f"torch.compile can't trace this. It says: {max(sentences, key=len).rstrip('. ')[:200]}."
