"""The explorer's requests for later stages."""

import gzip
import json
import queue

import pytest
from made_up import Compiler, make_trace

from kernelext.views.trace.explorer import Explorer


class Browser:
    """Talks to an explorer as the page does."""

    def __init__(self, trace):
        self.replies = queue.Queue()
        self.explorer = Explorer(trace)
        self.explorer.send = lambda reply, buffers=(): self.replies.put((reply, buffers))

    def send(self, **message):
        self.explorer._handle_custom_msg({"id": "a", **message}, [])

    def outcome(self):
        steps = []
        while "step" in (message := self.replies.get(timeout=60))[0]:
            steps.append(message[0]["step"])
        reply, buffers = message
        return steps, reply, [json.loads(gzip.decompress(buffer)) for buffer in buffers]


def test_a_requested_stage_comes_with_its_steps_and_new_findings():
    browser = Browser(make_trace())
    browser.send(want=["cpu", "stages", "hlo"])
    steps, reply, [stage] = browser.outcome()
    assert steps[-1] == "Optimizing"
    assert (stage["name"], stage["links"]) == ("hlo", {"1": [0]})
    assert reply["findings"][-1]["kind"] == "fallback"


def test_another_target_comes_without_lowering_and_keeps_its_own_findings():
    trace = make_trace()
    browser = Browser(trace)
    browser.send(want=["h100"])
    [target] = browser.outcome()[2]
    assert (target["title"], target["kernels"]) == ("NVIDIA H100", None)
    assert target["stages"] == dict.fromkeys(Compiler.stage_names)
    browser.send(want=["h100", "stages", "hlo"])
    assert len(browser.outcome()[1]["findings"]) == len(trace.findings) + 1
    browser.send(want=["cuda"])
    assert browser.outcome()[1] == {"id": "a", "error": "No such card."}


def test_in_the_kernel_graph_a_lone_instruction_is_a_group_too():
    browser = Browser(make_trace())
    browser.send(want=["cpu", "kernel graph"])
    [graph] = browser.outcome()[2]
    assert (graph["nodes"][0]["opens"], graph["launches"]) == ("fused", [[["fused"], 0]])


def test_kernels_and_their_stages_can_be_requested():
    browser = Browser(make_trace())
    browser.send(want=["cpu", "kernels"])
    [[kernel]] = browser.outcome()[2]
    assert kernel["stages"] == {"llvm": None}
    browser.send(want=["cpu", "kernels", 0, "llvm"])
    assert browser.outcome()[2][0]["name"] == "llvm"


@pytest.mark.parametrize(
    ("name", "error"), [("asm", "No assembler here."), ("broken", "RuntimeError: no luck")]
)
def test_a_failed_stage_says_why(name, error):
    browser = Browser(make_trace())
    browser.send(want=["cpu", "stages", name])
    assert browser.outcome()[1]["error"] == error


@pytest.mark.parametrize("stop", [lambda b: b.send(stop=True), lambda b: b.explorer.close()])
def test_stopped_work_frees_the_compiler_for_the_next_request(stop):
    slow, queued = Browser(make_trace()), Browser(make_trace())
    slow.send(want=["cpu", "stages", "slow"])
    while slow.replies.get(timeout=60)[0]["step"] != "Optimizing":
        continue
    queued.send(want=["cpu", "stages", "hlo"])
    stop(slow)
    assert slow.outcome()[1]["error"] == "Stopped."
    assert queued.outcome()[1]["done"]
