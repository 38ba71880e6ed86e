"""This module puts into words what a survey found wrong with an array."""

from collections.abc import Iterator

import numpy as np

from kernelext.model.sparse.compressed import Compressed
from kernelext.model.sparse.storage import Problem, Storage, Window, and_more, bracketed
from kernelext.model.sparse.survey import Survey
from kernelext.model.sparse.values import full

_BOTH = {"duplicate": "sum_duplicates", "unsorted": "sort_indices"}
_METHODS = {
    **{("scipy", format): _BOTH for format in ("csr", "csc", "bsr")},
    ("scipy", "coo"): dict.fromkeys(_BOTH, "sum_duplicates"),
    ("torch", "coo"): dict.fromkeys(_BOTH, "coalesce"),
    ("jax", "bcoo"): _BOTH,
    ("jax", "bcsr"): dict.fromkeys(_BOTH, "sum_duplicates"),
}


def problems(survey: Survey) -> Iterator[Problem]:
    storage = survey.storage
    yield from storage.problems
    if (slot := survey.out_of_range.first) is not None:
        yield Problem("out_of_range", _out_of_range(storage, slot, survey.out_of_range.count), slot)
    if len(survey.shared):
        yield from _with_claim(storage, _duplicates(survey))
    if (slot := survey.unsorted.first) is not None:
        place = storage.index(*(axis[0] for axis in storage.entries(slot, slot + 1)[1:]))
        message = (
            f"The entry at {place}, in slot {bracketed(storage.slot_index(slot))}, is stored after "
            f"one that it should precede{and_more(survey.unsorted.count)}."
        )
        yield from _with_claim(storage, Problem("unsorted", message, slot))
    if (padding := int(survey.padding.sum())) > storage.slots / 2:
        share = f"{padding / storage.slots:.0%} of the slots are padding"
        yield Problem("padding", share + _why_padded(survey))


def crowded(storage: Storage, count: int, slot: int) -> Problem:
    message = (
        f"This is sparse enough for 2:4, but the four elements from {storage.slot_index(slot)} "
        f"have more than two entries{and_more(count)}. Prune each group of four to two."
    )
    return Problem("two_four", message, slot)


def _why_padded(survey: Survey) -> str:
    storage = survey.storage
    if storage.n_batch and survey.padding.min() == 0:
        first = int(survey.padding.argmin()) * (storage.slots // len(survey.padding))
        fullest = storage.slot_index(first)[: storage.n_batch]
        return (
            f", because every batch has as many slots as the fullest, {bracketed(fullest)}. "
            "An array without batch axes needs none."
        )
    if storage.format == "dia":
        return ", because the diagonals hang over the edge. CSR needs none."
    return ". They take memory and time, so build the array with fewer slots."


def _out_of_range(storage: Storage, slot: int, count: int) -> str:
    indices = (f"`{b.name}` is {full(b.items[slot // b.span])}" for b in storage.indices)
    reason = f"{' and '.join(indices)}, outside the shape {storage.axes}"
    if isinstance(storage, Compressed):
        batch, at = divmod(slot // storage.area, storage.each)
        if at >= storage.offsets[batch, -1:].sum():
            reason = f"it is after the last {storage.line}"
    advice = "Correct the index" + ", or store a zero to make the slot padding" * storage.pads
    return (
        f"Slot {bracketed(storage.slot_index(slot))} holds {full(storage.data.items[slot])}, but "
        f"{reason}{and_more(count)}. {advice}."
    )


def _duplicates(survey: Survey) -> Problem:
    storage, keys = survey.storage, survey.keys
    line, minor = divmod(int(survey.shared[0]), keys.width)
    plane, line = divmod(line, keys.lines)
    row, column = (minor, line) if storage.by_column else (line, minor)
    found = storage.within(Window(plane, row, row + 1, column, column + 1))
    slots = np.concatenate([entries.slot for entries in found])
    terms = [full(value) for value in storage.data.items[slots[:4]]] + ["…"] * (len(slots) > 4)
    message = (
        f"{storage.index(plane, row, column)} has {len(slots):,} slots, which add up: "
        f"{' + '.join(terms)}{and_more(len(survey.shared))}."
    )
    return Problem("duplicate", message, int(slots[0]))


def _with_claim(storage: Storage, problem: Problem) -> Iterator[Problem]:
    yield problem._replace(message=problem.message + _remedy(storage, problem.kind))
    if flag := storage.claims.get(problem.kind):
        truth = {"duplicate": "has duplicates", "unsorted": "isn't sorted"}[problem.kind]
        message = (
            f"`{flag}` is set, but the array {truth}. Operations that trust the flag may give "
            "wrong results, so build the array again without it."
        )
        yield Problem("invalid", message, problem.slot)


def _remedy(storage: Storage, kind: str) -> str:
    """Name the method of the array's own library that ends its duplicates or its disorder."""
    library, format = storage.kind.split()[0], storage.format
    if library == "torch" and isinstance(storage, Compressed):
        rule = " PyTorch's operators assume sorted, distinct indices."
        return f"{rule} Build the tensor from a coalesced COO tensor."
    method = _METHODS.get((library, format), {}).get(kind)
    if not method or kind in storage.claims:  # each method trusts the flag, and would do nothing
        return ""
    return f" Call `{method}()` to {'merge them' if kind == 'duplicate' else 'sort the entries'}."
