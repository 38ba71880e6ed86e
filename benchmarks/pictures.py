"""From running a cell in JupyterLab to a picture: ours, torchvista's and Model Explorer's.

It needs the `bench` extra. Give it a folder, and it saves a screenshot of each there. It exits
with 1 if `%%trace --eager` takes over 1.3 of torchvista's time. Both record one eager call.
"""

import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path

from drawn import wait_for

TESTS = Path(__file__).parents[1] / "tests"
ROUNDS, TURNS, MOST = 3, 15, 1.3  # docs/performance.md says why it isn't 1
SETUP = f"""%load_ext kernelext
import runpy, threading, time, jax, torch, torchvista, model_explorer, portpicker
from IPython.display import IFrame
from kernelext.views import highlight
workloads = runpy.run_path({str(TESTS / "workloads.py")!r})
model, ids = workloads["distilgpt2"]()
loss, params, x = workloads["jax_transformer"]()
model_explorer.server._check_new_version = lambda *_: {{}}  # which asks the internet

def explored(config):
    port = portpicker.pick_unused_port()
    options = dict(host="127.0.0.1", port=port, no_open_in_browser=True)
    threading.Thread(
        target=model_explorer.visualize_from_config, args=[config], kwargs=options, daemon=True
    ).start()
    while not model_explorer.server._is_port_in_use("127.0.0.1", port):
        time.sleep(0.01)
    return IFrame(f"http://127.0.0.1:{{port}}/?data={{config.to_url_param_value()}}", 1100, 700)"""
EXPORTED = """exported = torch.export.export(model, (ids,))
explored(model_explorer.config().add_model_from_pytorch("distilgpt2", exported))"""
LOWERED = """with open("gradient.mlir", "w") as file:
    file.write(jax.jit(jax.grad(loss)).lower(params, x).as_text(debug_info=True))
explored(model_explorer.config().add_model_from_path(file.name))"""


def ours(cell):
    wait_for(cell, ".kx-box")


def torchvista(cell):
    wait_for(cell, "[class^=node-label_]")


def model_explorer(cell):
    wait_for(cell.frame_locator("iframe").locator("body:has(*)"), "webgl-renderer canvas")


CASES = [
    ("distilgpt2, eager", ours, "%%trace --eager\nmodel(ids).logits"),
    ("distilgpt2", ours, "%%fx\nmodel(ids).logits"),
    ("distilgpt2", torchvista, "torchvista.trace_model(model, ids)"),
    ("distilgpt2", model_explorer, EXPORTED),
    ("the JAX gradient", ours, "%%jaxpr\njax.grad(loss)(params, x)"),
    ("the JAX gradient", model_explorer, LOWERED),
]


def seconds(lab, drawn, code):
    lab.clear()
    # All that depends on the graph is forgotten. Libraries stay imported, and their source parsed.
    lab.run("jax.clear_caches(); torch._dynamo.reset(); highlight._lexed.clear()")
    start = time.perf_counter()
    drawn(lab.start(code))
    taken = time.perf_counter() - start
    lab.page.evaluate("async () => { await window.running }")
    return taken


def report(lab, case):
    model, drawn, code = case
    first, *later = (seconds(lab, drawn, code) for _ in range(ROUNDS + 1))
    median = statistics.median(later)
    print(f"{model:19}{drawn.__name__:16}first {first:5.1f} s, then {median:5.1f} s")
    for folder in sys.argv[1:]:
        lab.page.wait_for_timeout(2000)
        lab.page.screenshot(path=f"{folder}/{CASES.index(case)}.png")


def main():
    browser = runpy.run_path(str(TESTS / "browser/conftest.py"))
    with tempfile.TemporaryDirectory() as home, browser["running_lab"](Path(home)) as lab:
        lab.page.context.set_default_timeout(300_000)
        lab.run(SETUP)
        for case in CASES[:3]:
            report(lab, case)
        # This comes before Model Explorer, whose servers go on running in the kernel.
        turns = ([seconds(lab, *CASES[at][1:]) for at in (0, 2)] for _ in range(TURNS))
        ratio = statistics.median(eager / theirs for eager, theirs in turns)
        for case in CASES[3:]:
            report(lab, case)
        lab.blocked.clear()  # Model Explorer asks for fonts
    print(f"%%trace --eager against torchvista, in turns: {ratio:.2f}")
    return ratio > MOST


if __name__ == "__main__":
    sys.exit(main())
