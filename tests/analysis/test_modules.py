"""A trace's figures add up by module, and agree with PyTorch's own counts."""

import pytest
from torch.utils.flop_counter import FlopCounterMode

MODEL = """
import transformers
config = transformers.LlamaConfig(vocab_size=96, hidden_size=64, intermediate_size=160,
                                  num_hidden_layers=2, num_attention_heads=2, use_cache=False)
model, ids = transformers.LlamaForCausalLM(config), torch.randint(96, (2, 8))
"""


def test_a_training_steps_tree(torch_nb):
    torch_nb(MODEL)
    trace = torch_nb("%%kernels -t h100 --eager\nmodel(ids, labels=ids).loss.backward()")
    rows = {row.name: row for _, row in trace.modules.walk()}
    layers, mlp = rows["layers[*]"], rows["mlp"]
    assert (layers.kind, layers.repeats) == ("LlamaDecoderLayer", 2)
    assert mlp.paths == ("model.model.layers[0].mlp", "model.model.layers[1].mlp")
    assert sum(row.launches for row in trace.modules) == trace.launches
    assert sum(row.seconds for row in trace.modules) == pytest.approx(trace.estimate.seconds)
    assert sum(row.memory for row in trace.modules) == trace.estimate.peak_bytes
    with FlopCounterMode(display=False) as counter:
        torch_nb("model(ids, labels=ids).loss.backward()")
    counted = counter.get_flop_counts()
    real = [sum(n.values()) for name, n in counted.items() if name.endswith("mlp.down_proj")]
    assert (rows["down_proj"].flops, rows["down_proj"].launches) == (sum(real), 2 * 3)
    assert rows["down_proj"].memory >= 2 * 64 * 160 * 4
    products = [k for k in trace.kernels if k.module == "model.model.layers[*].mlp.down_proj"]
    assert len(products) == 3 and {k.frame[0].rpartition("/")[2] for k in products} == {
        "modeling_llama.py"
    }
    assert "layers[*] \u00d72" in repr(trace.modules)


def test_a_fused_kernel_belongs_to_the_module_that_most_of_it_comes_from(torch_nb):
    torch_nb("model = nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256)).requires_grad_(False)")
    torch_nb("big = torch.ones(512, 256)")
    trace = torch_nb("%kernels -t h100 model(big)")
    assert [kernel.module for kernel in trace.kernels] == ["model[0]", "model[1]"]
    linear, norm = trace.modules[0].children
    assert (linear.launches, norm.launches) == (1, 1)
    # The bias may be added in the norm's kernel, which takes none of the product's time for that.
    assert norm.seconds == pytest.approx(trace.estimate.running[1], rel=0.01)
