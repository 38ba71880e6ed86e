"""Whatever a traced cell does, the notebook's own `torch.cuda` and tensors are as before."""

import threading

import pytest
import torch
from reading import found

pytestmark = pytest.mark.torch_release

both_ways = pytest.mark.parametrize("flags", ["", "--eager"])


def observed():
    """Return all that tracing for a GPU changes for a while."""
    cuda = torch.cuda
    functions = cuda.is_available, cuda.get_device_properties, cuda.Event, torch.autocast.__init__
    attention = torch.ops.aten.scaled_dot_product_attention.default
    return (
        functions,
        cuda.is_available(),
        cuda.device_count(),
        torch.backends.mps.is_available(),
        (torch.version.cuda, torch.version.hip),
        torch.accelerator.current_accelerator(),
        torch._C._get_sdp_priority_order(),
        torch._C._dispatch_dump("aten::scaled_dot_product_attention"),
        dict(attention.py_kernels),
        torch._C._len_torch_dispatch_stack(),
        torch.is_autocast_enabled("cuda"),
        torch.Tensor.numpy,
    )


@both_ways
@pytest.mark.parametrize("target", ["mi300x", "metal"])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_in_the_backward_pass_leaves_everything_as_it_was(gpu_nb, flags, target, error):
    """A Python error there unwinds through the lent device, which once ended the process."""
    gpu_nb(f"def fail(grad): raise {error.__name__}")
    gpu_nb("opt = torch.optim.Adam(L.parameters()); L(z).sum().backward(); opt.step()")
    state = "[t.clone() for p in L.parameters() for t in (p, p.grad, *opt.state[p].values())]"
    before, tensors = observed(), gpu_nb(state)
    with pytest.raises(error):
        gpu_nb(f"""
            %%kernels -t {target} {flags}
            L.cuda()
            opt.step()
            with torch.autocast("cuda", bf16):
                y = L(z.cuda())
            print(end="")
            y.register_hook(fail)
            y.float().sin().sum().backward()
        """)
    assert observed() == before
    torch.testing.assert_close(gpu_nb(state), tensors, rtol=0, atol=0)
    gpu_nb("L(z).sum().backward(); opt.step()")


@both_ways
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("torch.cuda.Event(True).elapsed_time(torch.cuda.Event(True))", "time between two events"),
        ("ctypes.c_void_p(y.data_ptr())", "as a compiled extension does"),
        ("torch.cuda.mem_get_info()", "the card's free memory"),
    ],
)
def test_code_that_needs_the_real_card_gets_a_message_at_its_line(gpu_nb, flags, line, reason):
    gpu_nb("import ctypes")
    trace = gpu_nb(f"%%kernels -t h100 {flags}\ny = z.cuda().sin()\n{line}\ny.cos()")
    ((number, message),) = found(trace, "incomplete")
    assert (number, reason in message, trace.complete) == (3, True, False)
    assert [kernel.lines for kernel in trace.kernels] == [(2,)]


def test_a_tensor_that_a_library_keeps_becomes_a_real_one(gpu_nb):
    gpu_nb("import os")
    try:
        gpu_nb("%trace -t h100 --eager setattr(os.path, 'kept_by_a_test', z.cuda() * 2)")
        assert gpu_nb("torch.equal(os.path.kept_by_a_test, z * 2)")
    finally:
        gpu_nb("vars(os.path).pop('kept_by_a_test', None)")


def test_another_thread_is_told_the_truth_meanwhile(gpu_nb):
    seen = []

    def ask():
        seen.append((torch.cuda.is_available(), torch.ones(2).sum().device.type))

    def elsewhere():
        thread = threading.Thread(target=ask)
        thread.start()
        thread.join()

    ask()
    gpu_nb.names["elsewhere"] = type(
        "Call", (), {"__module__": "logging", "__call__": staticmethod(elsewhere)}
    )()
    gpu_nb("%%trace -t h100 --eager\nelsewhere()\nz * 2")
    assert seen[1:] == seen[:1]
