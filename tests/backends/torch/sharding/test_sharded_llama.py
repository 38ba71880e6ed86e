"""A Llama's training step on eight fake ranks, against figures that are worked out here."""

import pytest
from sharded_models import EIGHT_B, LLAMA_STEP, counted, kinds


@pytest.mark.models
@pytest.mark.parametrize(("flag", "layers"), [("--eager", 32), ("", 2)])
def test_a_llama_step_under_fsdp_with_tensor_parallelism(ranks, flag, layers):
    dp, tp, tokens = 2, 4, 256
    width, inner, words = (EIGHT_B[k] for k in ("hidden_size", "intermediate_size", "vocab_size"))
    ranks(f"""
        model = llama(mesh, num_hidden_layers={layers})
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        ids = torch.zeros(1, {tokens}, dtype=torch.long, device="meta")
    """)
    trace = ranks(f"%%kernels {flag} -t h100{LLAMA_STEP}")
    assert trace.complete and not kinds(trace) & {"approximate", "unsupported"}

    # These are the weights that one column of the mesh holds. The norms aren't split.
    layer = (2 * width**2 + 2 * width**2 // 4 + 3 * width * inner) // tp + 2 * width
    root = 2 * words * width + width
    assert counted(trace) == {
        ("all-gather", 2 * root, "dp"): 1,  # in bfloat16, and kept for the backward pass
        ("all-gather", 2 * layer, "dp"): 2 * layers,
        ("reduce-scatter", 4 * root, "dp"): 1,
        ("reduce-scatter", 4 * layer, "dp"): layers,
        # Two products add up their parts going forward, and the other five going backward.
        ("all-reduce", 2 * tokens * width, "tp"): 7 * layers,
    }
    assert not any(finding.kind == "collective" for finding in trace.findings)  # all were asked for
    assert {(c.line, c.group_size) for c in trace.collectives} == {(2, dp), (2, tp)}
    summed = [c.modules[0] for c in trace.collectives if c.group == "tp" and not c.backward]
    assert summed[-1] == f"model.model.layers[{layers - 1}].mlp.down_proj"

    # With so few tokens, the peak is where the root's gradients are sent, in float32.
    shards, estimate = 4 * (layers * layer + root) // dp, trace.estimate
    assert estimate.memory["weights"] == pytest.approx(shards, abs=1024)  # and RoPE's frequencies
    assert estimate.memory["optimizer"] == pytest.approx(2 * shards, abs=2048)  # and the counts
    # Older releases still hold the last gradient that they copied, in a loop's variable.
    gradients = estimate.memory["gradients"]
    assert gradients - shards - 4 * root in (0, 2 * words * width)
    logits = 0 if flag else 2 * tokens * words  # a compiled cell holds the model's whole output
    assert estimate.peak_bytes == pytest.approx(3 * shards + gradients + logits, abs=8192)
    assert ranks("model.lm_head.weight.is_meta and not optimizer.state")
    assert len({k.name for k in trace.kernels if k.language == "triton"}) > 5 or flag
    assert len(trace.kernels) < 250  # each layer's are the same
