"""The views of `%%bench`, `%%lazy` and `%devices` for a PyTorch model, in JupyterLab."""

import re

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser
SETUP = """
%reload_ext kernelext
import torch
class Net(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = torch.nn.Linear(2, width), torch.nn.Linear(width, width)
    def forward(self, x):
        x = self.up(x)
        return self.down(x)
def read(loss):
    return loss.item()
x = torch.ones(256, 2)
"""


@pytest.fixture(autouse=True)
def _setup(lab):
    lab.run(SETUP)


def test_a_timed_module_names_its_rows_and_two_timings_compare_by_kernel(lab):
    lab.run("net = Net(2048)")  # so that `down` is the slower one even on a busy machine
    cell = lab.run("%bench -d cpu -o a net(x)")
    expect(cell.locator('[data-mime-type="application/vnd.jupyter.stderr"]')).to_have_count(0)
    rows = cell.locator(".kx-bench tr", has_text="addmm")
    expect(rows).to_contain_text(["addmm in net.down", "addmm in net.up"])
    expect(rows).to_contain_text([re.compile(rf"In \[\d+\], line {n}") for n in (10, 9)])
    expect(cell.locator(".kx-kernel[aria-current]")).to_contain_text("down")

    view = lab.explore(
        "import copy, dataclasses\nb = copy.copy(a.trace)\n"
        "b.times = dataclasses.replace(b.times, kernels=(b.times.kernels[0] + 2, b.times.kernels[1]))\n"
        "%irdiff a b"
    )
    times = view.locator(".kx-diff-times > span")
    expect(times.nth(4)).to_contain_text("addmm in net.up")
    expect(times.nth(7)).to_contain_text("+2.00 s")
    expect(times.nth(11)).to_have_text("no change")


def test_lazy_graphs_say_where_and_why_they_are_cut(lab):
    lab.run("net = Net(2)\nopt = torch.optim.AdamW(net.parameters())")
    view = lab.explore("%%lazy\nloss = net(x).sum()\nloss.backward()\nopt.step()\nread(loss)")
    expect(
        view.get_by_text(re.compile(r"graphs 1-\d+, cut at line 4: lerp runs eagerly"))
    ).to_be_visible()
    helper = r"cut at In \[\d+\], line 12: Python needs a number"
    expect(view.get_by_text(re.compile(helper))).to_be_visible()
    expect(view.get_by_role("tab")).to_have_text(["lazy", "torchscript", "Graph", "Text"])


def test_devices_is_a_card_that_is_true_of_this_kernel(lab):
    lab.run(
        "import jax\njax.devices()\nthreads = torch.get_num_threads()\ntorch.set_num_threads(3)"
    )
    card = lab.run("%devices").locator(".kx-card")
    lab.run("torch.set_num_threads(threads)")
    expect(card.locator("tr", has_text="PyTorch").filter(has_text="cpu:0")).to_contain_text(
        "3 threads"
    )
    expect(card).not_to_contain_text("not started")
    expect(card.locator("td:empty")).to_have_count(0)
