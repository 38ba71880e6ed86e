"""Why `torch.compile` compiled again, and where its graphs break."""

import pytest

from kernelext.model.recompiles import Change
from kernelext.views.recompiles import recompiles_html

pytestmark = pytest.mark.torch_release

DEFINE = """
scale = 2
@torch.compile(backend="eager")
def f(v, k=1, more=()):
    return v * k * scale + len(more)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout()
    def forward(self, v):
        return self.drop(v)
net = Net()
g = torch.compile(net, backend="eager")
"""
CASES = [
    ("f(x)", "f(torch.ones(5))", ("shape", "v.shape[0]", "4", "5")),
    ("f(x)", "f(w)", ("shape", "v.ndim", "1", "2")),
    ("f(x)", "f(x.double())", ("dtype", "v", "float32", "float64")),
    ("f(w)", "f(w.T)", ("stride", "v.stride(0)", "4", "1")),
    ("f(x)", "f(x.clone().requires_grad_())", ("requires_grad", "v", "False", "True")),
    ("f(x)", "with torch.no_grad(): f(x)", ("grad mode", "", "on", "off")),
    ("f(x, 2)", "f(x, 3)", ("value", "k", "2", "3")),
    ("f(x)", "scale = 5; f(x)", ("value", "scale", "2", "5")),
    ("f(x, 1, [x])", "f(x, 1, [x, x])", ("length", "more", "1", "2")),
    ("f(x, x + 1)", "f(x, 2)", ("type", "k", "Tensor", "int")),
    ("g(x)", "net.eval(); g(x)", ("value", "self.drop.training", "True", "False")),
]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    import torch._dynamo

    torch._dynamo.reset()  # it remembers which sizes varied by file name and line
    yield
    torch._dynamo.reset()


@pytest.mark.parametrize(("first", "second", "change"), CASES)
def test_each_cause_against_an_earlier_cell(torch_nb, first, second, change):
    torch_nb(DEFINE + first)
    torch_nb(f"%%recompiles -o r\n{first}\n{second}")
    (finding,) = torch_nb["r"].findings
    assert (finding.kind, finding.line, finding.count) == ("recompile", 3, 1)
    assert [each.changes for each in torch_nb["r"].compilations] == [(Change(*change),)]
    assert finding.fix


def test_the_nearest_entry_is_blamed_and_the_cache_is_as_without(torch_nb):
    cell = """
graphs = []
def count(graph, inputs):
    graphs.append(graph)
    return graph
@torch.compile(backend=count, dynamic=False)
def f(a, b, k):
    return a * k + b
y, z = x + 1, x.double()
f(x, y, 1)
f(x, z, 1)
f(x, z, 2)
f(x, y, 1), f(x, z, 1), f(x, z, 2)
with torch.no_grad(): f(x, y, 1)
len(graphs)"""
    assert torch_nb("%%recompiles -o r" + cell) == torch_nb(cell) == 4
    names = [{change.name for change in each.changes} for each in torch_nb["r"].compilations]
    assert names == [set(), {"b"}, {"k"}, {""}]


def test_a_graph_break_is_said_once_and_its_parts_recompile_as_one(torch_nb, capfd):
    torch_nb("""
        %%recompiles -o r
        @torch.compile(backend="eager")
        def f(v):
            y = v + 1
            if y.sum() > 0:
                y = y * 2
            return y
        f(x)
        f(x.double());
    """)
    report = torch_nb["r"]
    broke, again = report.findings
    assert (broke.kind, broke.line, again.kind, again.line) == ("graph_break", 5, "recompile", 9)
    assert "torch.where" in broke.message
    assert len(broke.message) < 200 < len(broke.details)
    assert (again.count, len(again.compilations)) == (1, 2)
    assert [each.function for each in report.compilations] == ["f", "f, after line 5"] * 2
    assert "<details><summary>Dynamo" in recompiles_html(report)
    assert not capfd.readouterr().err


def test_the_recompile_limit(torch_nb, capfd):
    torch_nb("f = torch.compile(lambda v, tag: v + len(tag), backend='eager')")
    value = torch_nb("""
        %%recompiles -o r
        with torch._dynamo.config.patch(recompile_limit=3):
            ys = [f(x, 'a' * n) for n in range(6)]
        ys[-1]
    """)
    again, limit = torch_nb["r"].findings
    assert (again.kind, again.count, limit.kind, limit.line) == (
        "recompile",
        2,
        "recompile_limit",
        3,
    )
    assert "`f` hit" in limit.message
    assert value.tolist() == [6, 7, 8, 9]
    assert not capfd.readouterr().err


def test_two_of_torchs_modules_are_two_first_compilations(torch_nb):
    torch_nb("""
        %%recompiles -o r
        torch.compile(nn.Linear(4, 4), backend="eager")(x)
        torch.compile(nn.ReLU(), backend="eager")(x)
        torch._dynamo.reset()
    """)
    assert [each.function for each in torch_nb["r"].compilations] == ["Linear", "ReLU"]
    assert not torch_nb["r"].findings


def test_the_nearest_entry_is_blamed(torch_nb):
    torch_nb("""
        class Layer(nn.Module):
            def __init__(self, idx):
                super().__init__()
                self.idx, self.weight = idx, nn.Parameter(torch.ones(4))
            def forward(self, h, cache):
                return h * self.weight + cache[self.idx]
        layers, cache = [torch.compile(Layer(i), backend="eager") for i in range(5)], [x + i for i in range(5)]
    """)
    torch_nb("%%recompiles -o report\nh = x\nfor layer in layers: h = layer(h, cache)")
    names = [change.name for each in torch_nb["report"].compilations for change in each.changes]
    assert names[1:] == ["self.idx"] * 3


def test_a_function_that_hit_the_limit_earlier_is_said_to_run_eagerly(torch_nb):
    torch_nb(
        "def f(a): return a + 1\nfor n in range(2, 12): torch.compile(f, backend='eager', dynamic=False)(torch.ones(n))"
    )
    cell = "%recompiles -o report torch.compile(f, backend='eager', dynamic=True)(torch.ones(99))"
    torch_nb(cell)
    (finding,) = torch_nb["report"].findings
    assert finding.kind == "recompile_limit"
    assert "now runs eagerly" in finding.message and "torch.compiler.reset()" in finding.message
    torch_nb(f"torch.compiler.reset()\n{cell}")
    assert (len(torch_nb["report"].compilations), torch_nb["report"].findings) == (1, ())
