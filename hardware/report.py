"""Write a report of what really runs on this machine's device, and compare kernelext with it.

python hardware/report.py [cuda|mps|cpu]    by default, the best that is attached
"""

import contextlib
import datetime
import json
import os
import subprocess
import sys
import tempfile
import time
import xml.etree.ElementTree as ET
from pathlib import Path

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the tests share the card with this process

import jax
import on_device
import programs
import psutil
import torch

from kernelext.targets import table

HERE = Path(__file__).parent
TESTS_END = 330  # seconds from the start, which leaves time for the rest within eight minutes


def nearest_target(device):
    """Return the name of the absent target that stands for the device, and the device's own."""
    attached = table.resolve({"mps": "metal"}.get(device, device), "torch")
    cards = (each for each in table.TARGETS.values() if each.kind == attached.kind)
    alike = [each for each in cards if not each.card or each.card.arch == attached.card.arch]
    if not alike:
        sys.exit(f"No target is like the {attached.title}. Add it to kernelext/targets/table.py.")
    return alike[0].name, attached.title


@contextlib.contextmanager
def testing(device, outcome, start):
    """Run the device's tests meanwhile, and then fill in `outcome`."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--numprocesses=auto"]
        tests = psutil.Popen([*command, "-m", device, f"--junitxml={results}"], cwd=HERE.parent)
        try:
            yield
            tests.wait(max(1, start + TESTS_END - time.monotonic()))
        except psutil.TimeoutExpired:
            outcome["failed"] = [f"The tests were stopped after {TESTS_END} s."]
            return
        finally:
            for process in (*tests.children(recursive=True), tests) if tests.is_running() else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        cases = [
            case for case in ET.parse(results).iter("testcase") if case.find("skipped") is None
        ]
        failed = [c for c in cases if c.find("failure") is not None or c.find("error") is not None]
        outcome |= {"passed": len(cases) - len(failed), "failed": [c.get("name") for c in failed]}


def attempt(work, *args):
    """A program that the device refuses, as Metal does float64, is reported with its error."""
    try:
        return work(*args)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {str(error).splitlines()[0][:200]}"}


def main(device=None):
    start = time.monotonic()
    attached = [name for name in ("cuda", "mps") if getattr(torch, name).is_available()]
    if (device := device or next(iter(attached), None)) not in (*attached, "cpu"):
        return "No such GPU is attached. `make hardware DEVICE=cpu` reports on the CPU."
    target, title = nearest_target(device)
    report = {"device": title, "target": target, "date": str(datetime.date.today())}
    report |= {"torch": torch.__version__, "jax": jax.__version__, "known": [], "tests": {}}
    entries, calls = {}, {}

    def run(name):
        entry, calls[name] = on_device.program(name, device)
        return entry

    tests = testing(device, report["tests"], start) if device != "cpu" else contextlib.nullcontext()
    with tests:
        entries |= {name: attempt(run, name) for name in programs.CASES}
        entries |= on_device.jax_programs(device)
        report |= {"attention": on_device.attention()} if device == "cuda" else {}
    for name, modes in calls.items():  # now that nothing else uses the device
        torch.compiler.reset()
        entries[name]["seconds"] = {m: on_device.seconds(call, device) for m, call in modes.items()}
    large = programs.LARGE if device != "cpu" else ()
    report["seconds"] = {name: attempt(on_device.large, name, device) for name in large}
    if device == "cpu":  # its code follows the processor, so it is never compared
        entries = {name: {**entry, "code": []} for name, entry in entries.items()}

    path = HERE / "reports" / f"{target}-torch{'.'.join(torch.__version__.split('.')[:2])}.json"
    rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    path.write_text(f'{json.dumps(report, indent=1)[:-2]},\n "programs": {{\n{rows}\n}}}}\n')
    differs = subprocess.run([sys.executable, HERE / "compare.py", path]).returncode
    errors = [name for name, entry in entries.items() if "error" in entry]
    print(f"Programs that the device refused: {', '.join(errors) or 'none'}.")
    print(f"Wrote {path.relative_to(HERE.parent)} in {time.monotonic() - start:.0f} s.")
    return bool(differs or report["tests"].get("failed"))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
