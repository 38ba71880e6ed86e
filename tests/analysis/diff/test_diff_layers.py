"""A layer that is put into a model renumbers the others, which are still the same layers."""

import pytest

LINEAR = "nn.Linear({}, {}), nn.ReLU()"


def statuses(nb, before, after, cell):
    for name, setup in (("a", before), ("b", after)):
        nb(f"{setup}\n%trace -o {name} {cell}")
    diff = nb("%irdiff --no-kernels a b")
    return [(p.status, (p.after or p.before).op) for p in diff.operations if p.status != "same"]


@pytest.mark.parametrize("sizes", [(4, 8, 16, 8, 2), (4, 4, 4, 4, 4)])
def test_a_dropout_behind_each_relu(torch_nb, sizes):
    layers = [LINEAR.format(*sizes[at : at + 2]) for at in range(4)]
    nets = (
        f"net = nn.Sequential({', '.join(each + more for each in layers)})"
        for more in ("", ", nn.Dropout()")
    )
    assert statuses(torch_nb, *nets, "net(x)") == [("added", "dropout")] * 4


def test_a_hidden_layer(either_nb):
    make = "params = [(xp.ones((m, n)), xp.ones(n)) for m, n in zip({0}, {0}[1:])]".format
    either_nb("def net(h):\n    for w, b in params:\n        h = xp.tanh(h @ w + b)\n    return h")
    found = statuses(either_nb, make((4, 8, 16, 2)), make((4, 8, 8, 16, 2)), "net(x)")
    assert {status for status, _ in found} == {"added"}
    assert [op for _, op in found].count("tanh") == 1


def test_a_librarys_function_is_one_difference_and_the_users_own_is_not(jax_nb):
    jax_nb("@jax.jit\ndef own(h):\n    return jnp.exp(h) * 2")
    for name, call in {"a": "jax.nn.relu", "b": "", "c": "jax.nn.silu", "d": "own"}.items():
        jax_nb(f"%trace -o {name} jnp.sin({call}(x @ w))")

    def listed(line):
        pairs = jax_nb(f"%irdiff --no-kernels {line}").operations
        return [(p.status, p.op, len(p.inside)) for p in pairs if p.status != "same"]

    assert listed("a b") == [("removed", "relu", 2)]
    assert listed("a c") == [("removed", "relu", 2), ("added", "silu", 2)]
    assert listed("b d") == [("added", op, 0) for op in ("exp", "mul", "jit")]
