"""Alignment against known edits of made-up programs, renamed and reordered at random."""

import random
from dataclasses import dataclass, replace

import pytest

from kernelext.analysis.diff.dataflow import graph_of
from kernelext.analysis.diff.operations import Comparison
from kernelext.model import Edge, Node, Stage, Value

ARITY = {"sin": 1, "exp": 1, "pow": 1, "add": 2, "mul": 2, "sub": 2, "select": 3}
VECTOR = (Value((4,), "float32"),)


@dataclass(frozen=True)
class Step:
    op: str
    operands: tuple[str, ...] = ()
    power: int = 2


def program(rng, layers=None):
    """One random block, repeated with weights of its own. Nothing in it is dead."""
    steps, last = {"x": Step("input")}, "x"
    size, seed = rng.randint(3, 14), rng.random()
    for layer in range(layers or rng.choice([1, 3, 12])):
        block = random.Random(seed)
        values = [f"w{layer}", last]
        steps[values[0]], unused = Step("input"), dict.fromkeys(values)
        while len(values) < size or len(unused) > 1:
            op = block.choice(list(ARITY)) if len(values) < size else "sub"
            operands = block.choices(values, k=ARITY[op]) if len(values) < size else [*unused][:2]
            twins = (v for v in values if (steps[v].op, {*steps[v].operands}) == (op, {*operands}))
            if len(values) < size and any(twins):
                continue  # with two of a value, an edit of one has several right answers
            values.append(last := f"v{layer}.{len(values)}")
            steps[last] = Step(op, tuple(operands))
            unused = {v: None for v in unused if v not in operands} | {last: None}
    return steps | {"result": Step("output", (last,))}


def graph(steps, rng=None, rename=False):
    """With `rng`, in another order that the dataflow allows."""
    ids, nodes = {}, []

    def visit(name):
        if name not in ids:
            step = steps[name]
            for operand in step.operands:
                visit(operand)
            operands = list(step.operands)
            if rng and step.op in ("add", "mul"):
                rng.shuffle(operands)
            edges = tuple(Edge(ids[operand], 0) for operand in operands)
            details = (("y", str(step.power)),) * (step.op == "pow")
            ids[name] = len(ids)
            label = name + "'" * rename
            nodes.append(Node(ids[name], step.op, label, edges, VECTOR, details=details))

    for name in rng.sample(list(steps), len(steps)) if rng else steps:
        visit(name)
    inputs = [node.name for node in nodes if node.op == "input"]
    return graph_of([Stage("jaxpr", "jaxpr", "", {}, tuple(nodes))], inputs, ())


def differences(before, after, rng, rename=True):
    pairs = Comparison(graph(before), graph(after, rng, rename)).pairs()
    return sorted((p.status, p.op, p.latest.name.rstrip("'")) for p in pairs if p.status != "same")


def operations(steps):
    return [name for name, step in steps.items() if step.op in ARITY]


def inserted(steps, after, ops):
    for op in ops:
        name = f"{op} {after}"
        steps = {
            key: replace(step, operands=tuple(name if v == after else v for v in step.operands))
            for key, step in steps.items()
        } | {name: Step(op, (after,))}
        after = name
    return steps


def renamed_and_reordered(rng):
    steps = program(rng)
    return differences(steps, steps, rng), []


def one_inserted(rng):
    steps = program(rng)
    at = rng.choice(operations(steps))
    return differences(steps, inserted(steps, at, ["tanh"]), rng), [("added", "tanh", f"tanh {at}")]


def one_deleted(rng):
    steps = program(rng)
    at = rng.choice(operations(steps))
    found = differences(inserted(steps, at, ["tanh"]), steps, rng)
    return found, [("removed", "tanh", f"tanh {at}")]


def a_setting_changed(rng):
    steps = program(rng)
    at = rng.choice(operations(steps))
    steps[at] = replace(steps[at], op="pow")
    edited = steps | {at: replace(steps[at], power=3)}
    return differences(steps, edited, rng), [("changed", "pow", at)]


def operands_swapped(rng):
    steps = program(rng)
    at = rng.choice(operations(steps))
    steps[at] = Step("div", (*steps[at].operands, "other"))
    steps["other"] = Step("input")
    edited = steps | {at: Step("div", steps[at].operands[::-1])}
    return differences(steps, edited, rng, rename=False), [("changed", "div", at)]


def one_inserted_like_its_neighbours(rng):
    steps = program(rng)
    edited = inserted(steps, rng.choice(operations(steps)), ["sin"])
    return [found[:2] for found in differences(steps, edited, rng)], [("added", "sin")]


def three_of_twelve_layers_edited(rng):
    steps = edited = program(rng, layers=12)
    expected = []
    for layer in (2, 5, 9):
        at = rng.choice([name for name in operations(steps) if name.startswith(f"v{layer}.")])
        edited = inserted(edited, at, ["tanh", "cos"])
        expected += [("added", "tanh", f"tanh {at}"), ("added", "cos", f"cos tanh {at}")]
    return differences(steps, edited, rng), sorted(expected)


def an_edit_moved_to_another_layer(rng):
    steps = program(rng, layers=12)
    at = rng.choice([name for name in operations(steps) if name.startswith("v3.")])
    to = at.replace("v3.", "v7.")
    found = differences(inserted(steps, at, ["tanh"]), inserted(steps, to, ["tanh"]), rng)
    return found, [("added", "tanh", f"tanh {to}"), ("removed", "tanh", f"tanh {at}")]


CLEAR = [renamed_and_reordered, one_inserted, one_deleted, a_setting_changed, operands_swapped]
AMBIGUOUS = [
    one_inserted_like_its_neighbours,
    three_of_twelve_layers_edited,
    an_edit_moved_to_another_layer,
]


@pytest.mark.parametrize("edit", CLEAR)
def test_just_the_edit_is_found(edit):
    for seed in range(150):
        found, expected = edit(random.Random(seed))
        assert found == expected, seed


@pytest.mark.parametrize("edit", AMBIGUOUS)
def test_among_lookalikes_the_edit_is_always_seen_and_seldom_overstated(edit):
    """Alignment is greedy, so it can pair the wrong one of two operations that look the same."""
    results = [edit(random.Random(seed)) for seed in range(200)]
    assert all(len(found) >= len(expected) for found, expected in results)
    assert sum(found != expected for found, expected in results) <= 2
