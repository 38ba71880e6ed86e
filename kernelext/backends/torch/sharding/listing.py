"""This module lists the collectives among a cell's kernels, in the order in which they start."""

import collections
import re
from collections.abc import Iterator, Sequence

from kernelext.analysis import collectives as report
from kernelext.analysis.estimate import any_layer
from kernelext.backends.torch.parts import Generated, Part
from kernelext.backends.torch.sharding.placements import Shards
from kernelext.model import Finding, Stage
from kernelext.model.collectives import Collective
from kernelext.targets.table import Target

Parts = Sequence[tuple[Part, Generated]]
_PRIM = re.compile("^prim[ _]")  # torch 2.11's Dynamo puts this before DTensor's methods
_ASKED = re.compile(
    r"|(FSDP|DDP)'s \w+|gradients|(redistribute|(from|to)_local|full_tensor)(, .*)?"
)


def collectives(parts: Parts) -> Iterator[Collective]:
    for part, made in parts:
        for each in made.kernels:
            if not (exchange := each.work and each.work.exchange):
                continue
            kernel = part.with_origins(each)
            ops = (_PRIM.sub("", origin.op) for origin in kernel.origins if not each.eager)
            # A collective that the cell asks for by name needs no cause.
            causes = dict.fromkeys(op for op in ops if "c10d" not in op)
            yield Collective(
                exchange.collective,
                exchange.nbytes,
                exchange.devices,
                exchange.cause or ", ".join(causes),
                kernel.runs,
                kernel.name,
                origins=kernel.origins,
                group=exchange.group,
                backward=kernel.backward,
                per_machine=exchange.per_machine,
            )


def findings(parts: Parts) -> Iterator[Finding]:
    """Report only what DTensor exchanges unasked, because an operator needs other placements."""
    unasked = [each for each in collectives(parts) if not _ASKED.fullmatch(each.cause)]
    return report.findings(unasked)


def stage(parts: Parts, shards: Shards, target: Target) -> Stage:
    values = list(collectives(parts))
    alike = collections.defaultdict(list)
    for label, placements, value in shards.pieces:
        alike[any_layer(label), placements, value].append(label)
    pieces = [
        (pattern if labels[1:] else labels[0], placements, value)
        for (pattern, placements, value), labels in alike.items()
    ]
    mesh = max(shards.meshes, key=len, default=f"{shards.ranks} devices")
    return report.table(values, mesh, {"DTensors": pieces}, target)
