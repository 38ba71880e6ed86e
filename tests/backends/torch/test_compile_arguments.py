"""The arguments of a `torch.compile` that a cell calls."""

import pytest

pytestmark = pytest.mark.torch_release

SETUP = """
def f(v):
    return v.sin() * 2

def noisy(v):
    v = v.sin()
    print("between")
    return v.cos()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 2.0

    def forward(self, v):
        return v.sin() * self.scale

class Decorated(nn.Module):
    @torch.compile(dynamic=True)
    def forward(self, v):
        return v.sin() * 2

    @torch.compile(dynamic=True)
    def other(self, v):
        return v.sin() * 2

z = torch.ones(6, 5)
function, module = torch.compile(f, dynamic=True), torch.compile(Net(), dynamic=True)
in_place, plain, decorated = Net(), Net(), Decorated()
in_place.compile(dynamic=True)
"""


def is_dynamic(trace):
    return "Sym(s" in trace.stages["fx"].text


@pytest.mark.parametrize(
    "cell",
    [
        "function(z)",
        "module(z) if module.scale else z",
        "in_place(z)",
        "decorated(z)",
        "decorated.other(z)",
        "torch.compile(f, dynamic=True)(z)",
        "plain.compile(dynamic=True)\nplain(z)",
        "@torch.compile(dynamic=True)\ndef g(v):\n    return v.sin() * 2\ng(z)",
    ],
)
def test_each_way_to_ask_for_dynamic_sizes(torch_nb, cell):
    torch_nb(SETUP)
    trace = torch_nb(f"%%fx -t cpu\n{cell}")
    assert is_dynamic(trace)
    assert [node.op for node in trace.stages["fx"].nodes] == ["sin", "mul"]
    assert not trace.findings
    assert not is_dynamic(torch_nb("%fx -t cpu plain(z) + f(z)"))


def test_a_dynamic_kernel_takes_its_size_and_the_rest_of_the_cell_does_not(torch_nb):
    torch_nb(SETUP)
    trace = torch_nb("%%kernels -t h100\ny = module(z)\ny.exp()")
    assert [(k.lines, "xnumel = 30" in k.text) for k in trace.kernels] == [
        ((2,), False),
        ((3,), True),
    ]
    assert (trace.launches, trace.flops, trace.complete, trace.findings) == (2, 90, True, ())


def test_what_your_own_compiled_code_calls_is_inlined_as_by_torch(torch_nb):
    torch_nb(SETUP + "outer = torch.compile(lambda v: function(v) + 1)")
    torch_nb("whole = torch.compile(nn.Sequential(module))")
    trace = torch_nb("%fx -t cpu outer(z) + whole(z)")
    assert not is_dynamic(trace)
    assert "# graph" not in trace.stages["fx"].text


@pytest.mark.parametrize("magic", ["kernels -t h100", "check -t cpu", "bench", "run_on cpu"])
def test_fullgraph_raises_dynamos_error(torch_nb, magic, capsys):
    from torch._dynamo.exc import Unsupported

    torch_nb(SETUP + "strict = torch.compile(noisy, fullgraph=True)")
    with pytest.raises(Unsupported, match="print"):
        torch_nb(f"%%{magic}\nstrict(z)")


def test_a_loop_over_a_compiled_function_is_no_finding(torch_nb):
    torch_nb(SETUP + "strict = torch.compile(f, fullgraph=True)")
    trace = torch_nb("%%kernels -t h100\nfor _ in range(3):\n    y = strict(z)\ny")
    assert (trace.launches, trace.complete, trace.findings) == (3, True, ())


def test_options_hold_for_their_own_function_alone(torch_nb):
    torch_nb("""
        def twice(v):
            return (v * 3) * v
        half = torch.ones(8, dtype=torch.bfloat16)
        rounding = torch.compile(twice, options={"emulate_precision_casts": True})
        graphed = torch.compile(twice, mode="reduce-overhead")
    """)
    trace = torch_nb("%%kernels -t h100\na = rounding(half)\nb = graphed(half)\na, b")
    assert [".to(tl.bfloat16)" in kernel.text for kernel in trace.kernels] == [True, False]
    settings = [graph.package.settings for graph in trace._recipe._graphs]
    assert [each.inductor["triton.cudagraphs"] for each in settings] == [False, True]


def test_your_own_compilations_are_untouched(torch_nb):
    torch_nb("""
        seen = []
        def count(graph, inputs):
            seen.append(1)
            return graph
        layer = nn.Linear(4, 4)
        mine = torch.compile(layer, backend=count, fullgraph=True)
        before = mine(x)
    """)
    trace = torch_nb("%fx -t cpu mine(x) + torch.compile(layer, fullgraph=True)(x)")
    assert [node.op for node in trace.stages["fx"].nodes] == ["linear", "linear", "add"]
    assert torch_nb("torch.equal(mine(x), before), len(seen)") == (True, 1)


def test_a_transformation_says_that_it_ignores_them(torch_nb):
    torch_nb(SETUP)
    trace = torch_nb("%%fx -t cpu --vmap z\nfunction(z)")
    assert [(f.kind, f.line) for f in trace.findings] == [("approximate", 2)]
    assert "are ignored" in trace.findings[0].message
