"""A whole step is listed in the order in which it runs: forward, backward, then the optimizer."""

import pytest
from reading import dtypes, found, names

pytestmark = pytest.mark.torch_release

NET = "net = nn.Sequential(nn.Linear(256, 32), nn.ReLU(), nn.Linear(32, 8))"
STEP = "loss = net(z.cuda()).square().mean()\nloss.backward()\nopt.step()\nopt.zero_grad()"


def passes(trace):
    """List the parts of a step as they follow each other."""
    parts = [k.phase or ("backward" if k.backward else "forward") for k in trace.kernels]
    return [part for at, part in enumerate(parts) if parts[at - 1 : at] != [part]]


def test_the_default_optimizer_takes_the_foreach_path(gpu_nb):
    gpu_nb(f"{NET}\nopt = torch.optim.AdamW(net.parameters())")
    trace = gpu_nb(f"%%kernels -t h100\n{STEP}")
    assert passes(trace) == ["forward", "backward", "optimizer"]
    stepping = [k for k in trace.kernels if k.phase == "optimizer" and not k.eager]
    assert all(k.name.startswith("triton_for") and k.lines == (4,) for k in stepping) and stepping
    assert (found(trace, "graph_break", "fallback"), trace.complete) == ([], True)
    assert gpu_nb("len(opt.state), net[0].weight.grad") == (0, None)


@pytest.mark.parametrize(
    ("options", "flags", "kernel"),
    [("fused=True", "", "_fused_adamw_"), ("", "--eager", "_foreach_addcdiv_")],
)
def test_an_optimizer_that_runs_eagerly_is_listed(gpu_nb, options, flags, kernel):
    gpu_nb(f"{NET}\nopt = torch.optim.AdamW(net.parameters(), {options})")
    gpu_nb(STEP.replace(".cuda()", ""))  # so that it has its state, as in any step but the first
    trace = gpu_nb(f"%%kernels -t h100 {flags}\n{STEP}")
    assert passes(trace) == ["forward", "backward", "optimizer"]
    (step,) = (k for k in trace.kernels if k.name == f"aten.{kernel}")
    weights = 4 * (257 * 32 + 33 * 8)
    assert (step.eager, step.lines, step.bytes_written >= weights) == (True, (4,), True)
    assert gpu_nb("opt.state[net[0].weight]['step'].item()") == 1


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_a_scaler_and_clipping(gpu_nb):
    gpu_nb(f"{NET}\nopt = torch.optim.SGD(net.parameters(), 0.1); scaler = torch.amp.GradScaler()")
    trace = gpu_nb("""
        %%kernels -t t4 --eager
        with torch.autocast("cuda", torch.float16):
            loss = net(z.cuda()).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        scaler.step(opt)
        scaler.update()
    """)
    landmarks = ["_amp_foreach_non_finite_check_and_unscale_", "_foreach_norm", "_foreach_add_"]
    landmarks += ["_amp_update_scale_"]
    listed = [(k.name[5:], k.lines[0]) for k in trace.kernels if k.name[5:] in landmarks]
    assert listed == list(zip(landmarks, (5, 6, 7, 8), strict=True))
    assert dtypes(trace, "addmm", "mm") == {"float16"}
    assert trace.complete
    assert "_foreach_add_" in names(trace)
