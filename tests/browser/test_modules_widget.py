"""From a one-line cell to the dearest kernel, its module, and the model's own line."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

PACKAGE = """
import torch
from torch import nn

class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(64), nn.Linear(64, 64)

    def forward(self, x):
        x = self.norm(x)  # <img src=x onerror="window.injected = true">
        return self.mix(x).tanh()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Mixer() for _ in range(3)))
        self.head = nn.Linear(64, 50_000)

    def forward(self, x):
        x = self.layers(x)
        return self.head(x)
"""


def test_the_model_is_followed_from_its_dearest_kernel_and_from_its_tree(lab, tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "mixers.py").write_text(PACKAGE)
    lab.run(
        f"%load_ext kernelext\nimport sys; sys.path.append({str(folder)!r})\n"
        "import mixers, torch; net = mixers.Net().to('meta')\n"
        "tokens = torch.ones(8192, 64, device='meta')"
    )
    explorer = lab.explore("%%kernels -t h100 --eager\nnet(tokens)")
    source, kernels = explorer.locator(".kx-source"), explorer.locator(".kx-kernel")
    expect(source.locator(".kx-source-label")).to_have_text("mixers.py mixers")
    expect(source).to_contain_text('<img src=x onerror="window.injected = true">')
    expect(source).not_to_contain_text("__init__")
    assert lab.page.evaluate("window.injected") is None
    colours = source.locator(".kx-row.kx-linked").evaluate_all(
        "rows => rows.map(row => row.style.getPropertyValue('--kx-line')).filter(Boolean)"
    )
    assert len(set(colours)) == len(colours) == 3

    kernels.first.click()
    place = explorer.locator(".kx-place:visible")
    expect(place.get_by_role("button")).to_have_text(["net.head", "mixers.py, line 22"])
    expect(source.locator(".kx-main")).to_contain_text("return self.head(x)")

    explorer.get_by_role("tab", name="modules").click()
    rows = explorer.get_by_role("treeitem")
    names = ["net", "layers", "[*]", "norm", "mix", "head", "outside any module", "between kernels"]
    expect(rows.locator("code")).to_have_text(names)
    expect(rows.nth(2)).to_contain_text("\u00d73Mixer")
    rows.nth(3).click()
    expect(explorer.locator(".kx-scope code")).to_have_text("net.layers[*].norm")
    expect(source.locator(".kx-main")).to_contain_text("self.norm(x)")
    rows.nth(3).get_by_role("button", name="Show its kernels").click()
    expect(kernels).to_have_count(1)
    expect(kernels).to_contain_text("layer_norm")
    explorer.get_by_role("tab", name="aten").click()
    graph = explorer.locator(".kx-graph:visible")
    expect(graph).to_contain_text("layer_norm")
    expect(graph).not_to_contain_text("head")
    explorer.get_by_role("button", name="Show the whole model").click()
    expect(graph).to_contain_text("head")
