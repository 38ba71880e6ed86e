"""An inspection leaves the work of the user's other threads, or says that it can't."""

import pytest
from IPython.core.error import UsageError

# The thread works at a known moment: whenever the cell, or Dynamo for it, calls `meanwhile`.
THREAD = """
import threading
go, done, stop = threading.Semaphore(0), threading.Semaphore(0), []
def loop():
    while go.acquire() and not stop:
        work()
        done.release()
def meanwhile():
    go.release(); done.acquire()
    return 1
thread = threading.Thread(target=loop, name="trainer")
thread.start()
"""


@pytest.fixture
def start():
    started = []
    yield lambda nb, work: (nb(work), started.append(nb), nb(THREAD))
    for nb in started:
        nb("stop.append(1); go.release(); thread.join()")


def test_what_a_thread_writes_is_kept_and_what_the_cell_writes_is_not(either_nb, start):
    work = """
        class Box: pass
        count, mine, box, log, stats = 0, 0, Box(), [], {"n": 0, "scale": 2}
        box.n = box.own = 0
        def work():
            global count, born
            count, born = count + 1, True
            box.n += 1; log.append(1); stats["n"] += 1
        def bump():
            global mine
            mine += 1
    """
    start(either_nb, work)
    trace = either_nb(
        "%%trace\nbump(); box.own = 5; meanwhile()\nx * count * len(log) * stats['scale']"
    )
    assert either_nb("count, born, box.n, log, stats['n']") == (1, True, 1, [1], 1)
    assert either_nb("mine, box.own") == (0, 0)
    assert "thread" not in [finding.kind for finding in trace.findings]


def test_a_change_that_may_be_either_ones_is_a_finding(either_nb, start):
    start(either_nb, "log = [0]\ndef work(): log.append(1)")
    trace = either_nb("%%trace\nlog.append(2); meanwhile(); x + 1")
    (finding,) = [each for each in trace.findings if each.kind == "thread"]
    assert "`log`" in finding.message and "'trainer'" in finding.message
    assert either_nb["log"] == [0]


TRAINING = """
    def make():
        torch.manual_seed(0)
        m = nn.Linear(4, 1)
        return m, torch.optim.Adam(m.parameters())
    def train(m, opt):
        opt.zero_grad(); m(x).sum().backward(); opt.step()
    model, optimizer = make()
    def work(): train(model, optimizer)
"""


def test_a_model_that_a_thread_trains_loses_no_step(torch_nb, start):
    start(torch_nb, TRAINING)
    torch_nb("meanwhile(); torch.compiler.assume_constant_result(meanwhile);")
    trace = torch_nb("%trace model(x) * meanwhile()")
    assert trace.inputs == ("model.weight", "model.bias", "x")
    assert trace.flops == 2 * 4 + 1  # the product and the multiplication; a bias isn't counted
    for cell in ("%trace --eager model(x)", "%trace -t h100 model(x)", "%bench model(x)"):
        with pytest.raises(UsageError, match="The thread 'trainer' .* Nothing was changed"):
            torch_nb(cell)
    torch_nb("meanwhile()\nalone = make()\nfor _ in range(3): train(*alone)")
    assert torch_nb("optimizer.state[model.weight]['step'].item()") == 3
    assert torch_nb("torch.equal(model.weight, alone[0].weight)")


def test_a_thread_never_sees_a_tracer(jax_nb, start):
    start(jax_nb, "import queue; q = queue.Queue()\ndef work(): q.put(w.sum())")
    with pytest.raises(UsageError, match="The thread 'trainer' uses `w`"):
        jax_nb("%trace w + 1")
    with pytest.raises(UsageError, match="The thread 'trainer' uses `q`"):
        jax_nb("%run_on q.put(x + 1)")
    jax_nb("%trace x + meanwhile() + q.qsize()")
    assert jax_nb("q.get_nowait().tolist(), q.empty()") == (8, True)
