"""Where tensors are while a cell really runs on another device, and what that costs the cell."""

import subprocess
import sys

import pytest
import torch

from kernelext.features import bench
from kernelext.features.bench import sampling

pytestmark = pytest.mark.torch_release

GPUS = [pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("cuda", "mps")]
on_every_device = pytest.mark.parametrize("device", ["lazy", *GPUS])

MODES = "modes = torch._C._len_torch_function_stack"
NET = """
class Net(nn.Module):
    def __init__(self):
        super(Net, self).__init__()
        self.layer, self.scale = nn.Linear(4, 4), nn.Parameter(torch.ones(4))
    def forward(self, x: torch.Tensor):
        where = x.device
        assert isinstance(self.layer, nn.Linear)
        return self.layer(x) * self.scale + torch.arange(4, device=where) + len(np.zeros(2))
net = Net()
"""
LOADER = """
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
data = TensorDataset(torch.randn(8, 4), torch.randn(8, 4))
loader = DataLoader(data, 4, shuffle=True)
net = nn.Linear(4, 4, bias=False)
opt = torch.optim.Adam(net.parameters(), 0.1)
"""
EPOCH = """
for a, b in loader:
    opt.zero_grad()
    ((net(a) - b) ** 2).sum().backward()
    opt.step()
    places = data.tensors[0].device.type, a.device.type, opt.state[net.weight]['step'].device.type
"""


@pytest.fixture
def eager_bench(monkeypatch):
    """Time the eager row alone, and let that be on the lazy device, which %%bench refuses."""

    def add(results, cell, swept, value, profiled):
        with cell.subject("eager") as subject:
            results.rows.append(sampling.measure(subject, "eager", cell.device, "", []))
        results.findings += cell.findings

    monkeypatch.setattr(bench, "_device_names", list)
    monkeypatch.setattr(bench._Results, "add", add)
    for name in ("WARM_SECONDS", "SAMPLE_SECONDS"):
        monkeypatch.setattr(sampling, name, 0.0)


@on_every_device
def test_a_cell_that_makes_nothing_runs_under_no_mode(torch_nb, device):
    torch_nb(NET + MODES)
    assert torch_nb(f"%%run_on {device} --eager\nnet(x).device.type, modes()") == (device, 0)


@pytest.mark.parametrize("device", GPUS[:1])
def test_the_fused_transformer_path_runs(torch_nb, device):
    torch_nb("layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()")
    torch_nb("s = torch.randn(2, 3, 8)")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch_nb(f"%%run_on {device} --eager\nwith torch.no_grad(): layer(s)")
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}


@on_every_device
@pytest.mark.parametrize(
    ("setup", "made"),
    [
        ("", "torch.ones(4)"),
        ("", "nn.Linear(4, 4).weight"),
        (NET, "Net().scale"),
        ("def make(device=None): return torch.zeros(4, device=device)", "make()"),
        ("from torch import eye as identity", "identity(4)"),
        ("kinds = {'dense': nn.Linear}", "kinds['dense'](4, 4).bias"),
        ("from transformers import pytorch_utils", "pytorch_utils.Conv1D(4, 4).weight"),
        ("", "__import__('torch').ones(4)"),
        ("device = 'cpu'", "torch.ones(4).to(device)"),
        ("data = torch.utils.data.TensorDataset(torch.ones(2, 4))", "data[0][0]"),
    ],
    ids=range(10),
)
def test_what_the_cell_makes_is_on_the_device(torch_nb, device, setup, made):
    torch_nb(setup or "pass")
    assert torch_nb(f"%%run_on {device} --eager\n(x + {made}).device.type") == device
    assert torch_nb.names.get("device", "cpu") == "cpu"


@on_every_device
def test_what_stays_on_the_host(torch_nb, device):
    cell = f"%%run_on {device} --eager\n"
    assert torch_nb(cell + "torch.rand(2, generator=torch.Generator())").is_cpu
    assert torch_nb(cell + "with torch.device('cpu'): y = torch.ones(2)\ny").is_cpu


@on_every_device
def test_code_that_names_a_gpu_is_placed_by_the_same_rule(torch_nb, device):
    torch_nb("device = 'cuda' if torch.cuda.is_available() else 'mps'")
    made = torch_nb(f"%%run_on {device} --eager\ntorch.ones(2), torch.ones(2).to(device)")
    assert [tensor.device.type for tensor in made] == [device, device]


def test_compiled_code_places_new_tensors_by_the_same_rule(torch_nb):
    """Dynamo captures nothing on the lazy device, so here the default device is the other one."""
    torch_nb("""
        library = {'torch': torch}
        exec(compile('def make(): return torch.ones(2)', '/site-packages/a.py', 'exec'), library)
        make, graphs = library.pop('make'), []
        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        def both(x): return x * 2, torch.ones(2), make()
    """)
    from kernelext.backends.torch.new_tensors import _Mode

    with _Mode(torch.device("meta")):
        made = [torch_nb["both"](torch_nb["x"]) for _ in range(2)][-1]
    assert [tensor.device.type for tensor in made] == ["cpu", "meta", "cpu"]
    assert len(torch_nb["graphs"]) == 1
    assert torch_nb["both"](torch_nb["x"])[1].is_cpu


@pytest.mark.parametrize("device", GPUS)
def test_a_compiled_cell_makes_its_tensors_and_layers_on_the_gpu(torch_nb, device):
    value = torch_nb(f"%%run_on {device}\nnn.Linear(4, 2)(x + torch.ones(4))")
    assert value.device.type == device


@on_every_device
def test_a_loader_and_adams_step_stay_on_the_host(torch_nb, device):
    weights = []
    for magic in ("", f"%%run_on {device} --eager"):
        torch_nb(LOADER)
        for _ in range(2):  # the second time, Adam has its state already
            torch_nb(magic + EPOCH)
        weights.append(torch_nb["net"].weight)
    assert torch_nb["places"] == ("cpu", device, "cpu")
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)


@on_every_device
def test_a_datasets_own_tensors_stay_on_the_host(torch_nb, device):
    torch_nb("""
        class Numbers:
            def __len__(self): return 4
            def __getitem__(self, at): return {'x': torch.tensor(at), 'host': torch.ones(1).is_cpu}
    """)
    cell = "next(iter(torch.utils.data.DataLoader(Numbers(), 4, shuffle=True)))"
    batch = torch_nb(f"%%run_on {device} --eager\n{cell}")
    assert batch["x"].device.type == device and batch["host"].cpu().all()


def test_lazy_blames_no_cut_on_a_loader_or_on_adams_step(torch_nb):
    torch_nb(LOADER)
    trace = torch_nb(f"%%lazy{EPOCH}assert places == ('cpu', 'lazy', 'cpu')")
    assert [f for f in trace.findings if f.kind in ("graph_break", "incomplete")] == []
    assert not [f for f in trace.findings if "randperm" in f.message or "random_" in f.message]


@on_every_device
def test_the_eager_row_runs_under_a_mode_only_if_it_must(torch_nb, device, eager_bench):
    torch_nb(f"{LOADER}{MODES}")
    seen = []
    torch_nb.names["note"] = type("Note", (), {"__module__": "logging", "it": seen.append})

    def modes(cell):
        seen.clear()
        timed = torch_nb(f"%%bench -d {device}\n{cell}\nnote.it(modes())")
        return seen[-5:], "overhead" in [finding.kind for finding in timed.findings]

    assert modes(f"{EPOCH}assert places == ('cpu', '{device}', 'cpu')") == ([0] * 5, False)
    assert modes("y = x + torch.ones(4) if len(x) > 9 else x") == ([0] * 5, False)
    assert modes("y = x + torch.ones(4)") == ([1] * 5, True)


@pytest.mark.parametrize("device", ["cpu", *GPUS[:1]])
def test_the_roofline_has_the_dtype_of_the_products(torch_nb, device, monkeypatch):
    for name in ("WARM_SECONDS", "SAMPLE_SECONDS", "PROFILE_SECONDS"):
        monkeypatch.setattr(sampling, name, 0.0)
    cell = f"with torch.autocast('{device}', torch.bfloat16):\n    y = w @ w"
    assert torch_nb(f"%%bench -d {device}\n{cell}").profile.peaks.dtype == "bfloat16"


@pytest.mark.parametrize("device", ["lazy", *GPUS[:1]])
def test_a_plain_step_can_follow_a_fresh_adams_first(torch_nb, device):
    torch_nb(LOADER)
    step = "opt.zero_grad()\nnet(x).sum().backward()\nopt.step()"
    # Older Dynamo does this to an optimizer on a GPU, and never compiles one on the lazy device.
    as_dynamo = "opt.param_groups[0]['capturable'] = True" * (device == "lazy")
    torch_nb(f"%%run_on {device}\n{step}\n{as_dynamo}")
    torch_nb(step)
    assert torch_nb("opt.state[net.weight]['step'].item()") == 2


@pytest.mark.cuda
def test_the_device_that_a_cell_runs_on_is_current(torch_nb):
    last, before = torch.cuda.device_count() - 1, torch.cuda.current_device()
    if not last:
        pytest.skip("needs two GPUs")
    made = torch_nb(f"%%run_on cuda:{last} --eager\nx.cuda() + torch.ones(4, device='cuda')")
    assert (made.device.index, torch.cuda.current_device()) == (last, before)


def test_a_random_state_that_waits_for_cudas_start_is_forgotten(torch_nb):
    if torch.cuda.is_initialized():
        pytest.skip("CUDA has started")
    waiting = list(torch.cuda._queued_calls)
    torch_nb("%%lazy\ntorch.cuda.set_rng_state(torch.zeros(16, dtype=torch.uint8).cpu())\nx * 2")
    assert torch.cuda._queued_calls == waiting


@pytest.mark.cuda
def test_an_inspection_that_starts_cuda_puts_its_random_state_back():
    code = """if True:
        import kernelext, torch
        torch.manual_seed(7)
        assert not torch.cuda.is_initialized()
        kernelext.lazy(lambda x: x + torch.rand(4, device="cuda").tolist()[0], torch.ones(4))
        first = torch.rand(4, device="cuda")
        torch.manual_seed(7)
        assert torch.equal(first, torch.rand(4, device="cuda"))
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
