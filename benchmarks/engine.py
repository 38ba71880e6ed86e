"""What `--on` sends and what it adds, and whether distilgpt2 gives the local results on an engine.

Bytes are counted by a TCP relay between the notebook and the controller. It exits with 1 if a
target is missed. With `--quick`, it doesn't repeat the check and the timing locally.
"""

import contextlib
import json
import socket
import statistics
import sys
import threading
import time
from pathlib import Path

import ipyparallel
import torch
from quiet_shell import run, shell

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from engines import new_engine, running_cluster

PORTS = ("registration", "control", "mux", "task", "iopub", "notification", "broadcast")
MOST_BYTES = 1e6
wire = {"up": [], "down": []}


def relay(port):
    """Return a port that leads to this one, and count the bytes that pass."""
    server = socket.create_server(("127.0.0.1", 0))

    def pump(source, sink, way):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError), sink:
            while data := source.recv(2**20):
                wire[way].append(len(data))
                sink.sendall(data)

    def accept():
        while True:
            near, _ = server.accept()
            far = socket.create_connection(("127.0.0.1", port))
            for ends in ((near, far, "up"), (far, near, "down")):
                threading.Thread(target=pump, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return server.getsockname()[1]


def measure(title, cell):
    for counts in wire.values():
        counts.clear()
    start = time.perf_counter()
    result = run(cell)
    up, down = (sum(counts) for counts in wire.values())
    seconds = time.perf_counter() - start
    print(f"| {title} | {up / 1e6:,.2f} MB | {down / 1e6:,.2f} MB | {seconds:.1f} s |", flush=True)
    return result, up


def round_trip(cell):
    def once():
        start = time.perf_counter()
        run(cell)
        return time.perf_counter() - start

    return statistics.median([once() for _ in range(21)][1:])


def main():
    names = shell.user_ns
    run("%load_ext kernelext\nimport torch, workloads\nmodel, ids = workloads.distilgpt2()")
    run("x = torch.ones(4)")
    size = sum(p.nbytes for p in names["model"].parameters())
    forward = "with torch.no_grad():\n    logits = model(ids).logits"
    print(f"| distilgpt2, {size / 1e6:.0f} MB | sent | received | time |\n|---|---|---|---|")
    measure("the first `%%run_on --eager`", f"%%run_on --on gpu --eager\n{forward}")
    measure("the same again", f"%%run_on --on gpu --eager\n{forward}")
    is_same = torch.equal(names["logits"], run("model(ids).logits"))
    check, _ = measure("`%%check`", f"%%check --on gpu --text\n{forward}")
    measure("`%%bench`", f"%%bench --on gpu --text\n{forward}")
    bench, sent = measure("the same again", f"%%bench --on gpu --text\n{forward}")
    run("optimizer = torch.optim.SGD(model.parameters(), 1e-4)")
    step = "optimizer.zero_grad()\nmodel(ids, labels=ids).loss.backward()\noptimizer.step()"
    run(f"%%run_on --on gpu --eager\n{step}")
    _, sent_back = measure("a second training step", f"%%run_on --on gpu --eager\n{step}")
    here, there = (round_trip(f"%run_on {on} --eager x + 1") for on in ("", "--on gpu"))
    print(f"\n`%run_on --eager x + 1`: {there * 1e3:.0f} ms there, and {here * 1e3:.0f} ms here")
    print(f"The logits are {'the same' if is_same else 'different'}. {check!r}")
    is_right = is_same and check.ok
    if "--quick" not in sys.argv:
        local_check, local = (run(f"%%{name} --text\n{forward}") for name in ("check", "bench"))
        for title, each in (("there", bench), ("here", local)):
            times = ", ".join(f"{row.mode} {row.median * 1e3:.0f} ms" for row in each.rows)
            print(f"{title}: {times}, {each.trace.launches} launches")
        is_right &= check.rows[0].kernels_run == local_check.rows[0].kernels_run
        is_right &= [k.name for k in bench.trace.kernels] == [k.name for k in local.trace.kernels]
    return not (is_right and max(sent, sent_back) < MOST_BYTES)


if __name__ == "__main__":
    with running_cluster() as (cluster, client):
        number = new_engine(cluster, client).targets
        (path,) = Path(cluster.profile_dir).glob("security/*-client.json")
        connection = json.loads(path.read_text())
        connection |= {name: relay(connection[name]) for name in PORTS}
        with ipyparallel.Client(connection, profile_dir=cluster.profile_dir) as counted:
            shell.user_ns["gpu"] = counted[number]
            missed = main()
    sys.exit(missed)
