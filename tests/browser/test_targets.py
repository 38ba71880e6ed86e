"""Several targets, their kernels and the graph of kernels, in real JupyterLab."""

import ast
import importlib.util
import re

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

SETUP = """%load_ext kernelext
import jax, torch, torch.nn.functional as F
rows, gain, weight = torch.ones(64, 256), torch.ones(256), torch.ones(256, 512)"""
BODY = """
v = rows.pow(2).mean(-1, keepdim=True)
h = rows * torch.rsqrt(v + 1e-6) * gain
F.gelu(h @ weight)"""
FITS = "e => e.offsetHeight <= e.closest('.jp-WindowedPanel-outer').clientHeight"


@pytest.fixture(scope="module", autouse=True)
def tensors(session_lab):
    session_lab.run(SETUP)


def columns(explorer):
    return explorer.locator(".kx-column").all()


def tab(within, name):
    within.get_by_role("tab", name=name, exact=True).click()


def code(within, text, selector=""):
    return within.locator(f".kx-sheet .kx-row{selector}:visible", has_text=text)


def pinned_lines(explorer):
    return explorer.locator(".kx-source .kx-pinned .kx-number")


def test_the_menu_changes_the_target_and_keeps_the_tab_and_the_pin(lab):
    explorer = lab.explore("%%kernels -t cpu" + BODY)
    expect(explorer).not_to_contain_text("without this device")
    explorer.locator('[data-place="0:4"]').click()
    explorer.get_by_label("Target", exact=True).select_option("metal")
    expect(code(explorer, "c10::metal::erf", ".kx-pinned")).to_be_visible()
    expect(explorer.locator(".kx-target")).to_contain_text("generated without this device")
    tab(explorer, "aten")
    tab(explorer, "Text")
    explorer.get_by_label("Target", exact=True).select_option("cpu")
    expect(code(explorer, "aten.erf", ".kx-pinned")).to_be_visible()


def test_a_target_that_fails_says_why_in_place_and_in_its_own_finding(lab):
    lab.run("doubles = rows.double()")
    explorer = lab.explore("%%kernels -t cpu\ndoubles.sin()")
    explorer.get_by_label("Add a target").select_option("metal")
    expect(explorer.locator(".kx-notice:visible")).to_contain_text("float64")
    expect(explorer.locator(".kx-finding .kx-tag")).to_have_text(["metal"])
    cpu, metal = columns(explorer)
    metal.get_by_role("button", name="Close this target").click()
    expect(explorer.locator(".kx-finding")).to_have_count(0)
    expect(code(cpu, "sin()").first).to_be_visible()


def test_targets_side_by_side_need_no_kernel_and_light_each_other(lab):
    explorer = lab.explore("%%kernels -t metal -t cpu" + BODY)
    # The kernel is busy until the end, so it answers no request.
    lab.start("import os, time\nwhile not os.path.exists('seen'): time.sleep(0.05)")
    try:
        expect(explorer.locator(".kx-column")).to_have_count(2)
        metal, cpu = columns(explorer)
        code(metal, "precise::rsqrt").click()
        expect(pinned_lines(explorer)).to_have_text(["3"])
        expect(code(cpu, "", ".kx-pinned")).to_contain_text(["sqrt"])
        source, left, right = (e.bounding_box() for e in (explorer.locator(".kx-side"), metal, cpu))
        assert source["y"] + source["height"] <= left["y"] + 1
        assert left["y"] == right["y"]
        footer = explorer.locator(".kx-footer")
        for width, height in [(1280, 680), (1440, 900)]:
            lab.page.set_viewport_size({"width": width, "height": height})
            lab.page.wait_for_function(FITS, arg=explorer.element_handle())
            explorer.get_by_role("button", name="Next match").click()
            explorer.evaluate("e => e.scrollIntoView()")
            for part in (cpu.locator(".kx-cursor"), explorer.locator(".kx-answer b"), footer):
                expect(part.first).to_be_in_viewport()
    finally:
        lab.page.set_viewport_size({"width": 1300, "height": 1000})
        (lab.root / "seen").touch()


def test_boilerplate_folds_and_keeps_line_numbers_and_copy_has_it_all(lab):
    explorer = lab.explore("%%kernels -t metal -o t" + BODY)
    text = lab.run("print(t.kernels[0].text)").locator(".jp-OutputArea pre").inner_text()
    number = next(n for n, line in enumerate(text.split("\n"), 1) if "::rsqrt" in line)
    expect(code(explorer, "::rsqrt").locator(".kx-number")).to_have_text(str(number))
    expect(code(explorer, "kernel void")).to_have_count(1)
    expect(code(explorer, "#include")).to_have_count(0)

    lab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    explorer.locator(".kx-column").get_by_role("button", name="Copy").click()
    expect(explorer.get_by_role("button", name="Copied")).to_be_attached()
    assert lab.page.evaluate("navigator.clipboard.readText()").strip() == text.strip()

    explorer.get_by_role("button", name=re.compile("Show lines 1")).click()
    expect(code(explorer, "#include").first).to_be_visible()
    explorer.get_by_role("switch").uncheck()
    expect(explorer.locator(".kx-fold")).to_have_count(0)
    explorer.get_by_role("switch").check()
    expect(code(explorer, "#include")).to_have_count(0)


@needs_triton
def test_links_reach_ptx_and_sass_and_the_table_gains_registers(lab):
    explorer = lab.explore("%%kernels -t h100" + BODY)
    expect(code(explorer, "").first).to_contain_text("def triton_")
    code(explorer, "libdevice.rsqrt").click()
    for stage, instruction in [("ptx", "rsqrt.approx"), ("sass", "MUFU.RSQ")]:
        tab(explorer, stage)
        expect(code(explorer, instruction, ".kx-pinned")).to_be_visible()
    expect(pinned_lines(explorer)).to_have_text(["3"])
    expect(explorer.locator(".kx-kernel[aria-current] .kx-regs")).to_have_text(re.compile(r"^\d+$"))
    expect(explorer.locator(".kx-kernel-facts")).to_contain_text("no spills")

    tab(explorer, "ptx")
    for name in ("library", "gelu"):  # the call has no PTX, and the choice outlives it
        explorer.locator(".kx-kernel", has_text=name).click()
    expect(explorer.locator(".kx-kernel-bar:visible [aria-selected=true]")).to_have_text("ptx")
    expect(explorer.locator(".kx-scroller:visible")).to_have_attribute(
        "aria-label", re.compile("gelu.*, ptx")
    )


def test_grouped_by_kernel_arrows_show_bytes_and_a_box_leads_to_its_code(lab):
    explorer = lab.explore("%%trace" + BODY)
    explorer.locator('[data-place="0:2"]').click()  # a pin on another kernel mustn't win
    tab(explorer, "By kernel")
    labels = explorer.locator(".kx-traffic text")
    expect(labels).to_have_count(6)
    # float32: gain, rows and h, the product and its gelu, and weight.
    sizes = ["1.02 kB", "65.5 kB", "65.5 kB", "131 kB", "131 kB", "524 kB"]
    assert sorted(labels.all_text_contents()) == sorted(sizes)
    explorer.get_by_role("button", name=re.compile("Show the code of .*gelu")).click()
    expect(explorer.locator(".kx-kernel-bar:visible")).to_contain_text("gelu")


def test_jax_groups_by_fusion(lab):
    lab.run("square = jax.numpy.ones((8, 8))")
    explorer = lab.explore("%%trace\njax.numpy.sin(square) + 1")
    tab(explorer, "By kernel")
    expect(explorer.locator(".kx-traffic text")).to_have_text(["256 B", "256 B"])
    explorer.locator(".kx-folded:visible .kx-box-title").click()
    expect(explorer.locator(".kx-operation:visible", has_text="sine")).to_be_visible()
    explorer.get_by_role("button", name="Show the code").click()
    expect(code(explorer, "sine(")).to_be_visible()


def test_a_step_shows_its_eager_work_its_phases_and_a_templates_candidates(lab):
    lab.run("""layer = torch.nn.Linear(256, 256); opt = torch.optim.AdamW(layer.parameters(), fused=True)
tuned = torch.compile(lambda v: layer(v).relu(), mode="max-autotune")""")
    explorer = lab.explore("%%kernels -t h100\ny = tuned(rows.cuda())\nopt.step()")
    explorer.get_by_role("tab", name=re.compile(r"\d+ candidates")).click()
    expect(code(explorer, "a library call")).to_be_visible()
    explorer = lab.explore("%%kernels -t h100\nlayer(rows.cuda()).sum().backward()\nopt.step()")
    update = explorer.locator(".kx-kernel", has_text="fused_adamw")
    expect(update.locator(".kx-tag")).to_have_text(["eager", "optimizer"])


def test_the_answer_arrives_with_the_kernels_and_leads_to_why(lab):
    explorer = lab.explore("%%fx -t h100" + BODY)
    answer, line = explorer.locator(".kx-answers"), explorer.locator('[data-place="0:4"]')
    expect(answer).to_be_hidden()
    tab(explorer, "kernels")
    expect(answer).to_contain_text(re.compile(r"h1003 launchesabout \d+ µs .* of 79.1 GiB"))
    expect(explorer.locator(".kx-kernel .kx-estimate")).to_have_text([re.compile("~.* µs")] * 3)
    expect(line.locator(".kx-heat")).to_have_text(re.compile(r"~\d+%"))
    expect(line.locator(".kx-written")).to_have_text("⇅ 131 kB")  # the product's 64 by 512 floats
    line.click()
    expect(explorer.locator(".kx-boundary")).to_contain_text("mm is a library call")

    explorer.get_by_role("button", name="Open the estimate for h100").click()
    expect(explorer.locator(".kx-outlook")).to_contain_text("These are estimates.")
    expect(explorer.locator(".kx-share.kx-pinned").first).to_contain_text("Line 4")

    tab(explorer, "fx")
    tab(explorer, "By kernel")
    explorer.locator(".kx-explained text", has_text="65.5 kB").click()
    expect(explorer.locator(".kx-boundary")).to_contain_text("the work on its operand")

    tab(explorer, "passes")
    explorer.get_by_role("button", name="scheduler: fusion").click()
    expect(explorer.locator(".kx-pass-bar:visible")).to_contain_text("against scheduler: input")
    expect(explorer.locator('.kx-row[data-mark="-"]:visible').first).to_be_visible()
    explorer.locator(".kx-pass .kx-row.kx-linked:visible").first.click()
    expect(pinned_lines(explorer).first).to_have_text("2")


MODEL = """class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = torch.nn.LayerNorm(64), torch.nn.Linear(64, 4096)
    def forward(self, x):
        h = self.norm(x)
        mask = torch.arange(128)[:, None] >= torch.arange(128)
        h = F.scaled_dot_product_attention(h, h, h, mask)
        return self.up(h)
net, tokens = Block(), torch.ones(2, 4, 128, 64)"""


def test_a_models_table_sorts_and_leads_to_the_module_and_the_line(lab):
    lab.run(MODEL)
    explorer = lab.explore("%%kernels -o t -t h100 --grad\nnet(tokens).sum()")
    numbers, chosen = explorer.locator(".kx-kernel .kx-kernel-index"), ".kx-kernel[aria-current]"
    printed = lab.run(
        "print([(s, k.bytes_written) for s, k in zip(t.estimate.running, t.kernels)])"
    )
    seconds, written = zip(*ast.literal_eval(printed.locator("pre").last.inner_text()), strict=True)
    launched = list(range(len(seconds)))
    assert len(launched) > 6

    def expect_order(order):
        expect(numbers).to_have_text([str(at) for at in order])

    dearest = sorted(launched, key=lambda at: -seconds[at])
    assert dearest != launched
    expect_order(dearest)
    expect(explorer.locator(f"{chosen} .kx-kernel-index")).to_have_text(str(dearest[0]))
    head = explorer.locator(".kx-kernel-head")
    for column, sign in [("Writes", -1), ("Writes", 1), ("#", 0)]:
        head.get_by_role("button", name=column).click()
        expect_order(sorted(launched, key=lambda at: sign * written[at]))

    # The backward call has the same origin, and so has the kernel that prepares the mask.
    explorer.locator(".kx-kernel", has_text="attention").last.click()
    tab(explorer, "fx")
    explorer.locator(".kx-source .kx-row", has_text="scaled_dot").click()
    tab(explorer, "kernels")
    expect(explorer.locator(f"{chosen} .kx-kernel-name")).to_have_text("efficient_attentionlibrary")

    lab.page.keyboard.press("Escape")
    explorer.locator(".kx-kernel", has_text="layer_norm").first.click()
    expect(explorer.locator(f"{chosen} .kx-kernel-where")).to_have_text("net.norm")
    expect(explorer.locator(".kx-source .kx-main")).to_contain_text("self.norm(x)")
    place = explorer.locator(".kx-place:visible")
    expect(place).to_have_text(re.compile(r"net.normLayerNormIn \[\d+\], line 6"))
    place.get_by_role("button", name="Show only net.norm").click()
    expect(explorer.locator(".kx-kernel", has_text="attention")).to_have_count(0)
    expect(explorer.locator(f"{chosen} .kx-kernel-name")).to_have_text("layer_norm")
