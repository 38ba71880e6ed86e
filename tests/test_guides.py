"""Each guide's code prints what the guide says that it does.

`make guides` runs these tests with RENEW_GUIDES=1, which writes the real outputs into the guides.
"""

import os
import re
from pathlib import Path

import pytest
import torch
from IPython.utils.capture import capture_output

from kernelext.targets import needs

GUIDES = sorted((Path(__file__).parents[1] / "docs/guides").glob("*.md"))
MARKS = {
    "writing-a-kernel": [pytest.mark.triton],
    "will-it-fit-in-jax": [
        pytest.mark.jax_release,
        pytest.mark.skipif(not needs.has_plugin(), reason="needs JAX's CUDA plugin"),
    ],
}
CELL = re.compile(r"(?s)```python\n(?P<code>.*?)```\n(?:```text\n(?P<output>.*?)```\n)?")
MORE = "…"  # as an output's last line, this says that the guide shows only the first lines
MEASURED = re.compile(r"[\d.,]+ (s|ms|µs)\b")


@pytest.fixture
def guide_nb(nb):
    with torch.random.fork_rng():
        yield nb
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def output_of(nb, code):
    """Return what a terminal shows for a cell: its prints, its value and any error."""
    code = code.removeprefix("%load_ext kernelext\n")  # the fixture has loaded it
    with capture_output(display=False) as captured:
        outcome = nb.shell.run_cell(code, store_history=True)
    assert outcome.success or "# This fails" in code, captured.stdout + captured.stderr
    text = re.sub(r"\x1b\[[\d;]*m|Out\[\d+\]: \n?", "", captured.stdout + captured.stderr)
    return [line.rstrip() for line in text.strip("\n").splitlines()]


def comparable(code, lines):
    """Only `%%recompiles` prints measured times in a guide. Estimated times must be exact."""
    if code.startswith("%%recompiles"):
        return [MEASURED.sub("TIME", line) for line in lines]
    return lines


@pytest.mark.parametrize(
    "guide",
    [pytest.param(g, id=g.stem, marks=MARKS.get(g.stem, ())) for g in GUIDES],
)
def test_a_guide_shows_its_real_output(guide_nb, guide):
    renewing = os.environ.get("RENEW_GUIDES")

    def run(cell):
        code, shown = cell["code"], (cell["output"] or "").splitlines()
        real = output_of(guide_nb, code)
        if shown[-1:] == [MORE] and len(real) >= len(shown):
            real = [*real[: len(shown) - 1], MORE]
        assert renewing or comparable(code, real) == comparable(code, shown), code
        return f"```python\n{code}```\n" + "\n".join(["```text", *real, "```\n"]) * bool(real)

    renewed, cells = CELL.subn(run, guide.read_text())
    assert cells
    if renewing:
        guide.write_text(renewed)
