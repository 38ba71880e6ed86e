"""Sharded PyTorch in torch's fake process group, against figures that are worked out here."""

import collections
import json

import pytest
import torch
from IPython.core.error import UsageError
from real_peak import real_peak
from sharded_models import by_kind, counted, kinds

import kernelext

pytestmark = pytest.mark.torch_release

STEP = "model(x).sum().backward()\noptimizer.step()\noptimizer.zero_grad()"
ADAM = "optimizer = torch.optim.AdamW(model.parameters(), foreach=False)"
EAGER = "%%kernels --eager -t h100\n"


@pytest.mark.parametrize(
    "making", ["shard(Net(128), mesh['dp'])", "shard(split(Net(128), mesh['tp']), mesh['dp'])"]
)
@pytest.mark.parametrize("rows", [4, 512])
def test_the_peak_is_that_of_a_real_run(ranks, making, rows):
    ranks(f"model, x = {making}, torch.randn({rows}, 128)\n{ADAM}")
    first = ranks(f"%%kernels --eager -t cpu\n{STEP}").estimate
    real = real_peak(STEP, {name: ranks[name] for name in ("model", "x", "optimizer")}, False)
    assert first.peak_bytes == pytest.approx(real, rel=0.01)
    # By now FSDP has made its streams, and has weights whose memory it has given up.
    assert ranks(f"%%kernels --eager -t cpu\n{STEP}").estimate.peak_bytes == first.peak_bytes


@pytest.mark.parametrize("flag", ["", "--eager"])
def test_graphs_have_placements_and_kernels_have_local_shapes(ranks, flag):
    ranks("model = split(Net(layers=1), mesh['tp'])")
    trace = ranks(f"%%kernels {flag} -t h100\ny = model(x)\ny.sum().backward()")
    inputs = {n.name: (n.shapes[0], n.sharding) for n in trace.stages["aten"].terminals}
    assert inputs["model.layers[0].up.weight"] == ((8, 16), "tp: Shard(0)")
    assert inputs["model.layers[0].down.weight"] == ((16, 8), "tp: Shard(1)")
    first = trace.stages["aten" if flag else "fx"]
    partial = [n.shapes for n in first.nodes if n.sharding == "tp: Partial(sum)"]
    assert partial[0] == ((8, 16),)
    product = next(k for k in trace.kernels if k.name.endswith("mm"))
    assert product.flops == 2 * 8 * 16 * 32 // 4
    (found,) = trace.collectives
    assert (found.kind, found.nbytes, found.group_size, found.line) == ("all-reduce", 512, 4, 2)
    assert not any("wait" in kernel.name for kernel in trace.kernels)
    assert any("all_reduce" in each.producer.name for each in trace.boundaries)
    assert "model.layers[0].up.weight" in trace.stages["collectives"].text


@pytest.mark.parametrize("flag", ["", "--eager"])
def test_a_dtensor_is_redistributed_as_on_the_card(ranks, flag):
    """A mesh of CPUs has no all-to-all, and would gather instead."""
    ranks("d = distribute_tensor(x, mesh['tp'], [Shard(0)])")
    cell = "a = d.redistribute(placements=[Shard(1)])\nb = F.dropout(d).softmax(0)\na, b"
    trace = ranks(f"%%kernels {flag} -t h100\n{cell}")
    found = [(c.kind, c.nbytes, c.line, c.cause.lstrip("_")) for c in trace.collectives]
    assert set(found) == {("all-to-all", 128, 2, "redistribute"), ("all-gather", 512, 3, "softmax")}
    (unasked,) = (f for f in trace.findings if f.kind == "collective")
    assert unasked.line == 3 and "one all-gather of 512 bytes" in unasked.message
    if torch.__version__ >= "2.16":  # which gives each rank its random numbers in its own way
        assert kinds(trace) == (set() if flag else {"approximate"})
    assert ranks("mesh.device_type, d.device.type") == ("cpu", "cpu")


def test_every_call_of_torch_distributed(ranks):
    cell = """
        tp, y, parts = mesh.get_group("tp"), x.clone(), [x.clone() for _ in range(4)]
        dist.all_reduce(y)
        dist.all_gather(parts, x, group=tp)
        dist.reduce_scatter(y, parts, group=tp)
        dist.all_to_all_single(y, x)
        dist.broadcast(y, 1)
        dist.reduce(y, 0)
        dist.scatter(y, parts, 0, group=tp)
        dist.gather(y, parts, 0, group=tp)
        dist.send(x, 3)
        dist.irecv(y, 2).wait()
        dist.barrier()
    """
    trace = ranks("%%kernels --eager -t h100" + cell.replace("\n        ", "\n"))
    assert [(c.kind, c.nbytes, c.group_size) for c in trace.collectives] == [
        ("all-reduce", 512, 8),
        ("all-gather", 2048, 4),
        ("reduce-scatter", 2048, 4),
        ("all-to-all", 512, 8),
        ("broadcast", 512, 8),
        ("reduce", 512, 8),
        ("scatter", 2048, 4),
        ("gather", 2048, 4),
        ("send", 512, 2),
        ("receive", 512, 2),
        ("barrier", 0, 8),
    ]
    assert [c.line for c in trace.collectives] == list(range(3, 14))
    assert trace.complete and not kinds(trace) and not trace.estimate.gaps


@pytest.mark.parametrize("target", ["cpu", "h100"])
def test_a_value_from_other_ranks_is_said_to_be_made_up(ranks, capsys, target):
    cell = "n = torch.tensor(3)\ndist.all_reduce(n)\nprint(x.max().item() > 0)\nprint(int(n + 1))"
    trace = ranks(f"%%trace --eager -t {target}\n{cell}")
    assert capsys.readouterr().out.startswith("True\n25\n")
    assert [f.line for f in trace.findings if "isn't the real one" in f.message] == [5]
    cell = "got = [None] * 8\ndist.all_gather_object(got, 'a')\nprint(got[7])\n"
    trace = ranks(f"%%trace --eager -t {target}\n{cell}dist.broadcast_object_list(got, 1)")
    assert capsys.readouterr().out.startswith("a\n")
    (ended,) = (f for f in trace.findings if f.kind == "incomplete")
    assert ended.line == 5 and "an object from another rank" in ended.message
    ranks(f"%%trace --eager -t {target}\ndist.all_reduce(x)")  # which leaves no mark on `x`
    assert not kinds(ranks(f"%%trace --eager -t {target}\nprint(x.tolist())\nx + 1"))


def test_all_to_all_gives_each_rank_its_own_piece(ranks, capsys):
    cell = """tp, ids, got = mesh.get_group("tp"), torch.arange(8), torch.zeros(12).long()
dist.all_to_all_single(got, ids, [3] * 4, [3, 1, 2, 2], group=tp)
dist.all_to_all(list(got[:4].split(1)), list(ids[4:].split(1)), group=tp)
print(got.tolist())
dist.recv(got)"""
    trace = ranks(EAGER + cell)
    assert capsys.readouterr().out.startswith("[4, 4, 4, 4, 1, 2, 0, 1, 2, 0, 1, 2]")
    assert [f.line for f in trace.findings if "which rank has sent" in f.message] == [6]
    assert trace.stages["collectives"].text.startswith("# Mesh: 8 devices")


def test_synchronized_batch_normalization(ranks, capsys):
    """Ranks that all hold the same data get what one gets alone."""
    ranks("x, synced, plain = torch.randn(8, 3, 2), nn.SyncBatchNorm(3), nn.BatchNorm1d(3)")
    cell = """(y := {0}(x.requires_grad_())).sin().sum().backward()
print(torch.cat([*y[0], *x.grad[0], {0}.weight.grad, {0}.bias.grad, {0}.running_mean]).tolist())"""
    trace = ranks(EAGER + cell.format("synced"))
    ranks(cell.format("plain"))
    ours, real = (json.loads(x) for x in capsys.readouterr().out.splitlines() if x.startswith("["))
    assert ours == pytest.approx(real, abs=1e-5)
    assert counted(trace) == {("all-gather", 8 * 7 * 4, "world"): 1, ("all-reduce", 24, "world"): 1}
    assert trace.complete and not ranks["synced"].running_mean.any()


def test_fsdp_with_replicas_and_with_offloading(ranks):
    ranks(
        "both, off = shard(Net(), mesh), shard(Net(), mesh['dp'], offload_policy=CPUOffloadPolicy(False))"
    )
    layer = 4 * 2 * 16 * 32
    found = counted(ranks(f"{EAGER}both(x).sum().backward()"))
    assert found["reduce-scatter", layer, "tp"] == found["all-reduce", layer // 4, "dp"] == 3
    ranks("optimizer = torch.optim.AdamW(off.parameters())")
    estimate = ranks(f"{EAGER}off(x).sum().backward()\noptimizer.step()").estimate
    assert estimate.memory["optimizer"] == 0 and estimate.memory["weights"] < 3 * layer
    assert "offloads to the host" in estimate.gaps[0]


def test_a_model_that_the_cell_shards_is_left_whole(ranks):
    ranks("model = Net()")
    trace = ranks(f"{EAGER}shard(model, mesh['dp'])(x).sum().backward()")
    assert len(trace.collectives) == 11
    assert ranks("type(model), type(model.head.weight)") == (ranks["Net"], torch.nn.Parameter)
    ranks("shard(model, mesh['dp'])(x).sum().backward()")


def test_a_ddp_that_the_cell_makes_leaves_no_hooks(ranks):
    ranks("model = Net()")
    ranks("%%trace --eager -t cpu\nnew = DDP(model)\nnew.cycle = [new]\ny = new(x)")
    with torch.profiler.profile() as real:
        ranks("model(x).sum().backward()")
    assert not [e.name for e in real.events() if e.name.startswith("c10d::")]


def test_the_buckets_and_options_of_ddp(ranks):
    ranks("""
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
        with torch.device("meta"):
            large, wide = DDP(Net(2048), init_sync=False), torch.empty(8, 2048)
        halved, spare = DDP(Net()), Net()
        halved.register_comm_hook(None, fp16_compress_hook)
        spare.unused = nn.Linear(4, 4, bias=False)
        strict, lenient = DDP(spare), DDP(spare, find_unused_parameters=True)
    """)
    # Buckets close at 1 MiB and then at 25 MiB, and each large weight has 32 MiB.
    trace = ranks(f"{EAGER}large(wide).sum().backward()")
    assert [c.nbytes for c in trace.collectives] == [2**25 + 4 * 8 * 2048, *[2**25] * 5]
    weights = sum(c.nbytes for c in trace.collectives)
    assert trace.estimate.memory["gradients"] == 2 * weights  # the buckets are a second copy
    assert [f.line for f in trace.findings if "reverse order" in f.message] == [None]

    weights = 4 * (3 * 2 * 16 * 32 + 8 * 16)
    cell = "with halved.no_sync():\n    halved(x).sum().backward()\nhalved(x).sum().backward()"
    assert [(c.nbytes, c.line) for c in ranks(EAGER + cell).collectives] == [(weights // 2, 4)]
    trace = ranks(f"{EAGER}lenient(x).sum().backward()")
    assert [c.nbytes for c in trace.collectives] == [weights + 64, 4 * 8] and not kinds(trace)
    (refusal,) = ranks(f"{EAGER}strict(x).sum().backward()").findings
    assert refusal.kind == "unsupported" and "find_unused_parameters" in refusal.message
    cell = (
        "new = DDP(Net().cuda(3), device_ids=[3], init_sync=False)\nnew(x.cuda(3)).sum().backward()"
    )
    assert [c.nbytes for c in ranks(EAGER + cell).collectives] == [weights]
    ranks("table = DDP(nn.Embedding(8, 4, sparse=True))")
    (end,) = ranks("%%kernels --eager -t cpu\ntable(torch.arange(3)).sum().backward()").findings
    assert end.kind == "incomplete" and "a sparse tensor's collective" in end.message


def test_a_collective_takes_the_time_of_its_slowest_link(fake_ranks, tmp_path):
    nb = fake_ranks(8, 8)
    cell = "for group in mesh.get_group('tp'), mesh.get_group('dp'), None:\n"
    nb("big = torch.empty(10**9 // 4, device='meta')")
    trace = nb(f"{EAGER}{cell}    dist.all_reduce(big, group=group)")
    assert [(c.group, c.per_machine) for c in trace.collectives] == [
        ("tp", 8),
        ("dp", 1),
        ("world", 8),
    ]
    # A ring sends 2(n-1)/n of the bytes, through NVLink, one network adapter or eight of them.
    by_hand = [2 * 7 / 8 / 450, 2 * 7 / 8 / 50, 2 * 63 / 64 / 400]
    by_hand = [sent / 0.75 + 2e-6 * hops for sent, hops in zip(by_hand, (14, 14, 126), strict=True)]
    assert [c.estimated_seconds for c in trace.collectives] == pytest.approx(by_hand)
    estimate = trace.estimate
    assert estimate.seconds == pytest.approx(sum(by_hand), rel=0.01)
    assert estimate.bound == "communication"
    for text in estimate.basis, trace.stages["collectives"].text.replace("\n# ", " "):
        assert "450 GB/s" in text and "adapter of 50 GB/s" in text
    assert trace.on("l4").collectives[0].estimated_seconds > 10 * by_hand[0]
    trace.save(tmp_path / "trace.json")
    loaded = kernelext.load(tmp_path / "trace.json")
    assert [(c.group, c.estimated_seconds) for c in loaded.collectives] == [
        (c.group, c.estimated_seconds) for c in trace.collectives
    ]


def test_only_the_wait_for_a_collective_counts(ranks):
    ranks("big, a = torch.empty(2**26, device='meta'), torch.empty(8192, 8192, device='meta')")

    def seconds(cell):
        estimate = ranks(EAGER + cell).estimate
        assert sum(estimate.kernels) == pytest.approx(estimate.seconds)
        return estimate.seconds

    sending, product = seconds("dist.all_reduce(big)"), seconds("a @ a")
    assert product > 2 * sending
    assert seconds("dist.all_reduce(big)\na @ a") == pytest.approx(sending + product, rel=0.01)
    beside = "work = dist.all_reduce({}, async_op=True)\na @ a\nwork.wait()"
    assert seconds(beside.format("big")) == pytest.approx(product, rel=0.01)
    assert seconds(beside.format("a")) == pytest.approx(sending + product, rel=0.01)


@pytest.mark.parametrize(("rows", "is_hidden"), [(2**16, True), (8, False)])
def test_fsdp_fetches_a_layer_while_the_last_one_computes(fake_ranks, rows, is_hidden):
    nb = fake_ranks(8, 8)
    nb(f"""
        with torch.device("meta"):
            model, x = shard(Net(4096, layers=8), mesh["dp"]), torch.empty({rows}, 4096)
    """)
    trace = nb(f"{EAGER}model(x).sum().backward()")
    times = [c.estimated_seconds for c in trace.collectives]
    waited = trace.estimate.bounds["communication"]
    if is_hidden:  # nothing can hide the first layer's all-gather or its reduce-scatter
        assert waited == pytest.approx(2 * max(times), rel=0.05)
    else:  # the link is never idle
        assert sum(times) < trace.estimate.seconds < 1.1 * sum(times)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%trace\ndist.new_group([0, 1])\nx + 1", "makes a process group.*earlier cell"),
        ("%%trace --eager\nx + 1\ndist.destroy_process_group()", "ends a process group"),
        (
            "%%bench\ndist.broadcast_object_list([x], 1)",
            "may, as it can't be inspected past line 2",
        ),
        ("%%trace --grad\nmodel(x)", "`model` exchanges its gradients in hooks"),
        ("%%trace -t metal\nmodel(x)", "`model` is spread over several ranks.*-t h100"),
        ("%%check\nmodel(x)", "%%check can't run.*`model` is spread over them"),
        ("%%bench\ny = x + 1\ndist.all_reduce(y)", "%%bench can't run.*line 3 has one all-reduce"),
        ("%%lazy\ndist.barrier()\nx + 1", "%%lazy can't run.*line 2 has one barrier"),
    ],
)
def test_refusals_change_nothing(ranks, cell, message):
    ranks("model = shard(Net(), mesh['dp'])\ncount = dist.get_pg_count()")
    with pytest.raises(UsageError, match=message):
        ranks(cell)
    assert ranks("dist.get_pg_count() == count and isinstance(model.head.weight, DTensor)")
    ranks("model(x).sum().backward()")


def test_a_compiled_backward_pass_first_lays_out_its_incoming_gradient(ranks):
    ranks("""
        d = distribute_tensor(x, mesh["tp"], [Replicate()]).requires_grad_()
        columns = distribute_tensor(torch.ones(16, 16), mesh["tp"], [Shard(1)])
        def step(d):
            doubled = d * 2
            torch._dynamo.graph_break()
            (doubled @ columns).relu().to_local().sum().backward()
    """)
    (found,) = ranks("%%kernels -t h100\nstep(d)").collectives
    assert (found.kind, found.nbytes, found.backward) == ("all-reduce", 512, True)
    with torch.profiler.profile() as real:
        torch.compile(ranks["step"], backend="aot_eager")(ranks["d"])
    assert [e.name for e in real.events() if e.name.startswith("c10d::")] == ["c10d::allreduce_"]


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize("flag", ["--eager", ""])
def test_sequence_and_loss_parallelism_with_checkpoints(ranks, flag):
    ranks("model, ids = language_model(mesh), torch.randint(64, (2, 8))")
    cell = "with loss_parallel():\n    F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()"
    trace = ranks(f"%%kernels {flag} -t h100\n{cell}")
    for layer in () if flag else ranks["model"].layers:
        layer.compile(backend="aot_eager")  # which may drop a collective, and so must we
    with torch.profiler.profile() as real:  # this also needs DTensor's caches to be clean
        ranks(cell)
    sent = collections.Counter(e.name for e in real.events() if e.name.startswith("c10d::"))
    assert trace.complete and ("model.layers[1].up",) in {c.modules for c in trace.collectives}
    assert collections.Counter(c.kind for c in trace.collectives) == by_kind(sent)
