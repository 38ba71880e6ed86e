"""A long day's notebook: 600 magics in one real kernel, then interrupts, kills and a full disk.

A plain kernel gets the same edits, and has the frameworks do the same work with no magic. It exits
with 1 if anything is lost or stale, or if memory grows much faster than the plain kernel's. The
full disk is a small tmpfs, which takes root on Linux; without that, a limit on the size of files
stands in. Its argument is the seed.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from soak.day import MAGICS, Day
from soak.kernel import Kernel

COUNT, INTERRUPTS, KILLS = 600, 4, 2
# How much each may grow after the first 200 magics.
ALLOWED = {"helper MB": 60, "open files": 2, "threads": 1, "hidden names": 100}
MOST_OF_PLAIN = 1.25  # the kernel's growth, since `Out` also keeps each magic's result
HELPED = [name for name, magic in MAGICS.items() if magic.uses_helper]

_TORCH = "torch.compile(lambda: act(x @ w) * {scale}, dynamic=False)()"
_DYNAMO = "torch.compile(lambda: %s, backend='eager', dynamic=False)()"
_JAX = "jax.jit(lambda u, params: jact(u @ params['w']) * {scale})"
_CALL, _EAGER = f"{_JAX}(u, params)", "jact(u @ params['w']) * {scale}"
# The framework's own share of each magic's work. The magics that aren't here have none.
PLAIN = {
    "fx": _DYNAMO % "branchy(x @ w) * {scale}",
    "fx, a training step": _DYNAMO % "act(model(x)).sum()",
    "jaxpr": f"{_JAX}.trace(u, params).jaxpr",
    "trace --vmap": "jax.make_jaxpr(jax.vmap(lambda a: jact(a * {scale})))(u)",
    "kernels, torch": _DYNAMO % "act(x @ w) * {scale}",  # Inductor's share is in the helper
    "kernels, jax": f"{_JAX}.lower(u, params).compile().as_text()",
    "run_on, torch": "torch.compile(lambda: branchy(x @ w), dynamic=False)()",
    "run_on, jax": f"{_CALL}, {_EAGER}",
    "check, torch": _TORCH,
    "check, jax": f"{_CALL}, {_EAGER}",
    "bench, torch": _TORCH,
    "bench, jax": f"{_CALL}, {_EAGER}",
    "refs": "ref[...] = jact(u)[-1]",
    "recompiles": "jact(u[:2]), jact(u[:3]), jact(u)[:3]",
    "irdiff": f"{_JAX}.trace(u, params).jaxpr",
}


def usage_by_hundred(day, work):
    names, usage = [], {}
    while len(names) < COUNT:
        names += day.random.sample([*MAGICS], len(MAGICS))
    for at, name in enumerate(names[:COUNT], 1):
        day.edit()
        work(name)
        if at % 100 == 0:
            usage[at] = day.usage()
    return usage


def plain_day(folder, seed):
    with Kernel(Path(folder, "plain"), Path(folder, "cache")) as kernel:
        day = Day(kernel, seed, ever_new_shapes=True)
        # Past these limits Dynamo would stop compiling, and so do less than the magics do.
        kernel(f"torch._dynamo.config.recompile_limit = {COUNT}")
        kernel(f"torch._dynamo.config.accumulated_recompile_limit = {COUNT}")
        return usage_by_hundred(day, lambda name: kernel(PLAIN.get(name, "").format(**day.values)))


def long_day(day):
    with ThreadPoolExecutor() as pool:
        plain = pool.submit(plain_day, day.kernel.cache.parent, day.seed)
        usage = usage_by_hundred(day, day.works)
    for at, each in plain.result().items():
        usage[at] = {"plain kernel MB": each["kernel MB"], **usage[at]}
    growth = {what: last - usage[200][what] for what, last in usage[COUNT].items()}
    most = MOST_OF_PLAIN * growth["plain kernel MB"]
    allowed = ALLOWED | {"kernel MB": most, "plain kernel MB": most}
    print(f"{'after magics':24}" + "".join(f"{at:7}" for at in usage))
    for what, grown in growth.items():
        print(f"{what:24}" + "".join(f"{each[what]:7}" for each in usage.values()))
        if grown > allowed.get(what, 0):
            day.failures.append(f"{what} keeps growing")
    return f"{COUNT} magics, each after an edit, at {day.values['rows'] - 3} shapes"


def interrupts(day):
    delays = []
    for name in MAGICS:
        for _ in range(INTERRUPTS):
            day.edit()
            if (outcome := day.interrupt(name)).error:
                delays.append(outcome.late)
        day.works(name, "after an interrupt")
    return (
        f"{len(delays)} of {INTERRUPTS * len(MAGICS)} came in time, and took "
        f"{statistics.median(delays):.2f} s (at most {max(delays):.1f} s)"
    )


def kills(day):
    for name in HELPED:
        day.works(name)
        for _ in range(KILLS):
            day.edit()
            day.kill_helper(name)
            day.edit()  # so that the next magic needs the helper
            day.works(name, "after the helper's death")
    return f"{KILLS * len(HELPED)} kills"


def full_disk(day):
    disk, refused = day.kernel.cache, 0
    disk.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        mount = ["mount", "-t", "tmpfs", "-o", "size=32m", "soak", disk]
        if is_real := not subprocess.run(mount, capture_output=True).returncode:
            stack.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
        for name in ("metal", "check, torch"):
            for room in (0, 2**13, 2**16):
                day.edit("scale")
                with _filled(disk, room) if is_real else day.small_files(room):
                    refused += "Make room" in day.copes(name, "a full disk").error
                day.works(name, "once there is room")
    return f"{'a tmpfs' if is_real else 'RLIMIT_FSIZE'}, 6 times; {refused} refusals"


@contextlib.contextmanager
def _filled(disk, room):
    with (ballast := disk / "ballast").open("wb", buffering=0) as file:
        file.write(bytes(2**26))  # as much as fits
        file.truncate(file.tell() - room)
    yield
    ballast.unlink()


def two_notebooks(day):
    def work(each):
        for name in ("metal", "check, torch", "metal", "run_on, torch", "metal"):
            each.edit("scale")
            each.works(name, "beside another notebook")
            if each is not day:
                each.kernel("import kernelext; kernelext.clear_caches()")

    with Kernel(day.kernel.temporary, day.kernel.cache) as kernel, ThreadPoolExecutor() as pool:
        other = Day(kernel, 0)
        other.values["scale"] = day.values["scale"]  # so that both build the same kernels
        list(pool.map(work, (day, other)))
    day.failures += other.failures
    return "5 magics each, while one clears the cache"


def main(seed="0"):
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        with Kernel(Path(folder, "tmp"), Path(folder, "cache")) as kernel:
            day = Day(kernel, int(seed), ever_new_shapes=True)
            for trial in (long_day, interrupts, kills, full_disk, two_notebooks):
                before, said = len(day.failures), trial(day)
                verdict = f"{len(day.failures) - before} failures"
                print(f"{trial.__name__.replace('_', ' '):16}{verdict:14}{said}", flush=True)
        lines += [f"left behind: {path}" for path in kernel.leftovers()]
    print(*day.failures, *lines, sep="\n\n")
    return bool(day.failures or lines)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
