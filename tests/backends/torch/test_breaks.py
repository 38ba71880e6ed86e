"""A graph break says its cause once, in plain words, and what to do."""

import pytest

pytestmark = pytest.mark.torch_release

CAUSES = [
    ("y = y + 1 if y.sum() > 0 else y", "branches on a tensor's value", "`torch.where`"),
    ("n = y.sum().item()", "reads a tensor's value", "Keep the value as a tensor"),
    ("n = y.tolist()", "reads a tensor's value", "Keep the value as a tensor"),
    ("n = torch.equal(y, x)", "`equal` gives Python an answer", "as a tensor"),
    ("print(end='')", "can't print", "Remove the `print`"),
    ("y = y[y > 0]", "`x[mask]`", "`torch.where(mask, x, 0)`"),
    ("y = y.unique()", "result of `unique` depends", "a fixed size"),
    ("n = zlib.crc32(b'a')", "`zlib.crc32` isn't written in Python", "`torch.library.custom_op`"),
    ("n = time.time()", "the clock with `time.time`", "from outside"),
    ("torch.manual_seed(1)", "never traces `manual_seed`", "outside the compiled code"),
    ("y = left_out(y)", "`torch.compiler.disable`", "Remove the mark"),
    ("torch._dynamo.graph_break()", "asks for a break", "Remove it"),
    ("n = copy.deepcopy(y)", "It says: ", "move it out"),  # one that has no words of ours
]


def test_the_common_causes(torch_nb):
    torch_nb("import copy, time, zlib\nleft_out = torch.compiler.disable(lambda a: a)")
    cell = "\n".join(["%%fx\ny = x * 2", *(line for line, _, _ in CAUSES), "y + 1"])
    found = {f.line: f.message for f in torch_nb(cell).findings if f.kind == "graph_break"}
    assert sorted(found) == list(range(3, 3 + len(CAUSES)))
    for line, (_, cause, fix) in enumerate(CAUSES, 3):
        assert found[line].count(cause) == 1 and fix in found[line].partition(cause)[2]
    assert ["Dynamo" in message for message in found.values()].count(True) <= 1


def test_a_break_in_a_loop_gives_its_cause_once(torch_nb):
    torch_nb("def show(v):\n    for _ in range(2):\n        print(end='')\n    return v.sin()")
    broke, gave_up = torch_nb("%fx show(x * 2)").findings
    assert (broke.kind, gave_up.kind, broke.place) == ("graph_break", "fallback", gave_up.place)
    assert "can't print" in broke.message and "print" not in gave_up.message
    assert "All of this function runs eagerly" in gave_up.message


def test_a_training_steps_breaks_are_called_usual(torch_nb):
    torch_nb("""
        %%recompiles -o r
        p = nn.Parameter(x + 1)
        opt = torch.optim.SGD([p])
        @torch.compile(backend="eager")
        def step():
            (p * x).sum().backward()
            opt.step()
            opt.zero_grad()
        step()
    """)
    found = {each.line: each.message for each in torch_nb["r"].findings}
    assert found[6].startswith("The backward pass") and found[7].startswith("The optimizer's")
    assert all("usual in a training step" in message for message in found.values())
