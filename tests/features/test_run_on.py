"""`%%run_on` is the plain cell, elsewhere."""

import jax
import numpy as np
import pytest
import torch
from IPython.core.error import UsageError

from kernelext import Unavailable

pytestmark = pytest.mark.release

JAX_DEVICES = [
    "cpu:1",
    pytest.param("cuda", marks=pytest.mark.cuda),
    pytest.param("mps", marks=pytest.mark.mps),
]
TORCH_DEVICES = ["lazy", *JAX_DEVICES[1:]]


def test_names_and_values_are_the_plain_cells(either_nb, capsys):
    either_nb("log = []; count = 0")
    cell = """
        %%run_on cpu -o run
        n = 3; name = 'a'
        mean: float = np.mean([1.0, 2.0])
        count += 1; log.append(len(log))
        y = x * n
        same, pair = x, (y, [y + 1])
        def later(): return y * n
        y.sum()
    """
    assert either_nb(cell) == 30
    first = either_nb["run"]
    assert either_nb("(type(n), name, type(mean), same is x, pair[0] is y)") == (
        int,
        "a",
        np.float64,
        True,
        True,
    )
    assert either_nb("pair[1][0].tolist(), later().tolist()") == ([4, 7, 10, 13], [9, 18, 27, 36])
    assert either_nb(cell) == 30
    assert (either_nb["log"], either_nb["count"]) == ([0, 1], 2)
    assert not [finding for finding in first.findings if finding.kind == "fallback"]
    assert first.device == "cpu:0"
    assert first.compile_seconds > 0
    assert first.run_seconds > 0
    assert f"cpu:0 · {first.backend} · compile " in capsys.readouterr().out


def test_only_compilation_is_cached(either_nb):
    cell = "%%run_on cpu -o run\nx * scale"
    either_nb("scale = 3")
    either_nb(cell)
    either_nb("x = x + 1")
    assert either_nb(cell).tolist() == [6, 9, 12, 15]
    assert either_nb["run"].compile_seconds == 0
    either_nb("scale = 2")
    assert either_nb(cell).tolist() == [4, 6, 8, 10]


def test_line_form_python_function_and_eager(either_nb):
    either_nb("import kernelext\ny = %run_on cpu --eager -x")
    assert either_nb["y"].tolist() == [-1, -2, -3, -4]
    value, run = either_nb("kernelext.run_on(lambda a: a * 3, x, device='cpu', receipt=True)")
    assert value.tolist() == [3, 6, 9, 12]
    assert run.backend in ("jax.jit", "torch.compile")


def test_a_magic_inside_binds_its_names(either_nb):
    either_nb("%%run_on cpu\n%time y = x * 5")
    assert either_nb["y"].tolist() == [5, 10, 15, 20]


def test_jax_waiting_inside_the_cell(jax_nb):
    assert jax_nb("%%run_on cpu\n(x @ w).block_until_ready()").tolist() == [2, 4, 6, 8]


def test_a_missing_device_lists_those_that_are_there(either_nb):
    with pytest.raises(Unavailable, match=r"has no device cuda:99 here\. It has: .*cpu:0"):
        either_nb("%%run_on cuda:99\ny = x + 1")
    assert "y" not in either_nb.names


@pytest.mark.parametrize("eager", ["", "--eager"])
@pytest.mark.parametrize("device", JAX_DEVICES)
def test_jax_placement(jax_nb, device, eager):
    from kernelext.backends.jax import devices as jax_devices
    from kernelext.targets import devices

    jax_nb(
        "with jax.default_device(jax.devices('cpu')[0]):\n    x = jnp.arange(1.0, 5.0); p = {'w': x * 2, 'b': x}; ref = jax.new_ref(x)"
    )
    x = jax_nb["x"]
    jax_nb(
        f"%%run_on {device} {eager}\np['w'] = p['w'] - x\nref[0] = 9.0\nmade = jnp.ones(2)\nfresh = jax.new_ref(made)"
    )
    there = {jax_devices.attached()[devices.resolve(device, "jax")].device}
    assert jax_nb("p['w'].devices(), made.devices(), fresh[...].devices()") == (there,) * 3
    assert jax_nb("p['w'].tolist(), ref[...].tolist()") == ([1, 2, 3, 4], [9, 2, 3, 4])
    assert jax_nb["x"] is jax_nb["p"]["b"] is x
    assert jax_nb("ref[...].devices()") == x.devices() == {jax.devices("cpu")[0]}


@pytest.mark.parametrize("platform", ["METAL", "mps", "MTL", "mlx"])
def test_apple_plugins_are_found_by_any_of_their_names(monkeypatch, platform):
    from kernelext.targets import devices

    client = jax.devices("cpu")[0].client
    monkeypatch.setattr("jax._src.xla_bridge.backends", lambda: {"cpu": client, platform: client})
    assert devices.resolve(None, "jax") == "mps:0"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y = -y if y.sum() > 0 else y", "Line 3: .*--eager"),
        ("display(y)", "Line 3: .*--eager"),
        ("print(y)", "Line 3: .*--eager"),
        ("text = f'{y.sum():.2f}'", "Line 3: .*--eager"),
        ("rows = iter((y,))", r"`rows` \(tuple_iterator\)"),
        ("y + spread + pinned", "different devices.*--eager"),
        ("y + abstract", "`abstract` is a ShapeDtypeStruct"),
    ],
)
def test_jax_refuses_with_nothing_changed(jax_nb, line, message):
    jax_nb("p = {'w': w}; abstract = jax.ShapeDtypeStruct((4,), 'float32')")
    jax_nb("mesh = jax.sharding.Mesh(jax.devices('cpu')[:2], 'd')")
    jax_nb("pinned = jax.device_put(x, jax.devices('cpu')[3])")
    jax_nb("spread = jax.device_put(x, jax.NamedSharding(mesh, jax.P('d')))")
    with pytest.raises(UsageError, match=message):
        jax_nb(f"%%run_on cpu\ny = p['w'] = x + 1\n{line}")
    assert jax_nb["p"]["w"] is jax_nb["w"]
    assert not {"y", "rows", "text"} & jax_nb.names.keys()


FAILS_AS_IT_RUNS = "jax.jit(lambda: (bump(), jax.experimental.io_callback(lambda: 1 / 0, None)))()"


@pytest.mark.parametrize("where", ["cpu", "cpu --eager", "cpu:1", "cpu:1 --eager"])
@pytest.mark.parametrize("failure", ["1 / 0", FAILS_AS_IT_RUNS])
def test_jax_refs_are_as_they_were_after_an_error(jax_nb, where, failure):
    jax_nb("ref, steps = jax.new_ref(x), 0\n@jax.jit\ndef bump(): ref[...] += 1\nbump()")
    with pytest.raises(Exception, match="division by zero"):
        jax_nb(f"%%run_on {where}\nref[0] = 9.0\nsteps += 1\n{failure}")
    assert jax_nb("ref[...].tolist(), steps") == ([2, 3, 4, 5], 0)
    assert jax_nb("bump()\nref[...].tolist()") == [3, 4, 5, 6]


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize(("where", "steps"), [("cpu --eager", 3), ("cpu", 0), ("cpu:1 --eager", 0)])
def test_jax_weights_outlive_a_donating_step_that_is_cut_short(jax_nb, where, steps, failure):
    jax_nb("""
        import optax
        optimizer = optax.adam(0.1)
        def update(params, state):
            grads = jax.grad(lambda params: jnp.tanh(x @ params['w']).sum())(params)
            updates, state = optimizer.update(grads, state)
            return optax.apply_updates(params, updates), state
        step = jax.jit(update, donate_argnums=(0, 1))
        params, done, same = {'w': w / 10}, 0, x
        state = optimizer.init(params)
        history = [(jax.tree.map(jnp.copy, params), optimizer.init(params))]
        for _ in range(3): history.append(update(*history[-1]))
    """)
    loop = "for _ in range(3):\n    params, state = step(params, state); done += 1"
    with pytest.raises(failure) as raised:
        jax_nb(f"%%run_on {where}\n{loop}\nraise {failure.__name__}")
    assert jax_nb["done"] == steps and jax_nb["x"] is jax_nb["same"]
    now, expected = jax.tree.leaves(jax_nb("params, state")), jax_nb["history"][steps]
    for value, wanted in zip(now, jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(value, wanted, rtol=1e-5, atol=1e-7)
    assert ("What ran stays" in str(getattr(raised.value, "__notes__", ""))) == bool(steps)


@pytest.mark.parametrize("eager", ["", "--eager"])
@pytest.mark.parametrize("axis", ["Auto", "Explicit"])
def test_jax_sharded_refs_keep_their_mesh_after_an_error(jax_nb, axis, eager):
    jax_nb(f"""
        mesh = jax.make_mesh((2,), ('d',), (jax.sharding.AxisType.{axis},), devices=jax.devices('cpu')[:2])
        ref = jax.new_ref(jax.device_put(x, jax.NamedSharding(mesh, jax.P('d'))))
    """)
    jax_nb(f"%%run_on {eager}\nref[...] *= 2")
    with pytest.raises(ZeroDivisionError):
        jax_nb(f"%%run_on {eager}\nref[...] *= 2\n1 / 0")
    assert jax_nb("[s.data.tolist() for s in ref[...].addressable_shards]") == [[2, 4], [6, 8]]


@pytest.mark.parametrize("where", ["cpu:1", "cpu:1 --eager"])
def test_jax_functions_write_to_the_notebooks_ref_wherever_they_ran(jax_nb, where):
    jax_nb("ref = jax.new_ref(x)\n@jax.jit\ndef bump(): ref[...] += 1")
    for cell in [f"%%run_on {where}\nbump()"] * 2 + ["bump()", f"%%run_on {where}\nbump()"]:
        jax_nb(cell)
    assert jax_nb("ref[...].tolist(), ref[...].devices()") == ([5, 6, 7, 8], jax_nb("x.devices()"))


@pytest.mark.parametrize(
    "start", ["%%run_on cpu", "%%check", "%%check\nfrom jax.experimental import pallas"]
)
def test_jax_refuses_to_compile_freezing_the_notebooks_ref(jax_nb, start):
    jax_nb("ref = jax.new_ref(x)")
    with pytest.raises(UsageError, match="The cell freezes `ref`"):
        jax_nb(f"{start}\njax.freeze(ref) + 1")
    assert jax_nb("ref[...].tolist()") == [1, 2, 3, 4]


def test_jax_closures_made_in_the_cell_work_afterwards(jax_nb):
    jax_nb(
        "%%run_on cpu\nf = jax.jit(lambda a: a @ w)\ny, pullback = jax.vjp(f, x)\nkey = jax.random.key(1)"
    )
    assert jax_nb("f(x).tolist(), pullback(x)[0].tolist()") == ([2, 4, 6, 8],) * 2
    assert jax_nb("jax.random.bits(key) == jax.random.bits(jax.random.key(1))")


def test_jax_constants_are_never_stale(jax_nb):
    cell = "%%run_on cpu\njax.jit(lambda a: a + np.full(4, offset, 'f4'))(x) + np.full(4, offset, 'f4')"
    for offset in (1, 2):
        jax_nb(f"offset = {offset}")
        assert jax_nb(cell)[0] == 1 + 2 * offset


def test_torch_in_place_runs_once(torch_nb):
    torch_nb("x = torch.zeros(2)")
    torch_nb("%%kernels -t cpu\nx.add_(1)")
    assert torch_nb["x"].tolist() == [0, 0]
    assert torch_nb("%%run_on cpu\nx.add_(1)") is torch_nb["x"]
    assert torch_nb["x"].tolist() == [1, 1]


def test_torch_random_numbers_are_the_plain_cells(torch_nb):
    plain = torch_nb("torch.manual_seed(1)\ntorch.rand(4)")
    torch_nb("torch.manual_seed(1)")
    assert torch.equal(torch_nb("%%run_on cpu\ntorch.rand(4)"), plain)


def test_torch_keeps_what_ran_before_an_error(torch_nb):
    with pytest.raises(ZeroDivisionError):
        torch_nb("%%run_on lazy\nx.add_(1)\ny = x * 2\n1 / 0")
    assert torch_nb["x"].tolist() == [2, 3, 4, 5]
    assert (torch_nb["x"].device.type, torch_nb["y"].device.type) == ("cpu", "lazy")


def test_torch_runs_again_after_reset(torch_nb):
    cell = "%%run_on cpu\nx * 3"
    torch_nb(cell)
    for name in [
        name for name in torch_nb.names if name.startswith(("__compiled", "__builtins_d"))
    ]:
        del torch_nb.names[name]  # what %reset does to Dynamo's names
    assert torch_nb(cell).tolist() == [3, 6, 9, 12]


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_torch_placement(torch_nb, device):
    torch_nb("box = {'w': w}")
    x, w = torch_nb["x"], torch_nb["w"]
    value = torch_nb(
        f"%%run_on {device} -o run\nx.add_(1)\nmade = torch.ones(4)\nx @ box['w'] + made"
    )
    assert value.device.type == torch_nb["made"].device.type == device
    assert value.cpu().tolist() == [5, 7, 9, 11]
    assert torch_nb["x"] is x
    assert torch_nb["box"]["w"] is w
    assert (x.device.type, x.tolist()) == ("cpu", [2, 3, 4, 5])
    assert ("TorchScript" in torch_nb["run"].backend) == (device == "lazy")


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_torch_training_elsewhere_trains_the_model_here(torch_nb, device):
    setup = """
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh())
        opt, batch = torch.optim.Adam(model.parameters(), 0.01), torch.randn(8, 4)
    """
    step = "opt.zero_grad()\nloss = model(batch).square().mean()\nloss.backward()\nopt.step()"
    states = []
    for magic in ("", f"%%run_on {device} -o run\n"):
        torch_nb(setup)
        for cell in (magic + step, step, magic + step):
            torch_nb(cell)
        model = torch_nb["model"]
        states.append([model.state_dict(), [p.grad for p in model.parameters()]])
    if device == "lazy":
        assert "running statistics of `model[1]`" in torch_nb["run"].findings[0].message
        for state, _ in states:
            del state["1.running_mean"], state["1.running_var"]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_torch_backward_in_a_later_cell_reaches_the_inputs(torch_nb, device):
    torch_nb("x.requires_grad_()")
    torch_nb(f"%%run_on {device}\nloss = (x * x).sum()")
    assert torch_nb("loss.backward()\nx.grad.tolist()") == [2, 4, 6, 8]


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("other = x[:2]", "`x`, which shares memory with `other`"),
        ("other = x.to('meta')", "`other` is a meta tensor"),
    ],
)
def test_torch_refuses_with_nothing_changed(torch_nb, setup, message):
    torch_nb(setup)
    with pytest.raises(UsageError, match=message):
        torch_nb("%%run_on lazy\nx.add_(1)\ny = other * 2")
    assert torch_nb["x"].tolist() == [1, 2, 3, 4]
    assert torch_nb["x"].device.type == "cpu"
    assert "y" not in torch_nb.names


def test_an_empty_container_gets_its_array_even_if_the_cell_lets_go_of_it(jax_nb):
    jax_nb("box = {'log': [], 'table': {}}; alias = box['log']")
    jax_nb("%%run_on cpu\nbox.pop('log').append(x + 1); box['table']['y'] = x * 2")
    assert jax_nb("alias[0].tolist(), box['table']['y'].tolist()") == ([2, 3, 4, 5], [2, 4, 6, 8])
