"""Programs whose generated kernels are edited, and a wrong edit that suits any kernel."""

import ast
import re

_STEP = """
optimizer.zero_grad()
loss = {}
loss.backward()
optimizer.step()
"""
_GPT2 = """
import torch, transformers
torch.manual_seed(0)
config = transformers.GPT2Config(
    vocab_size=90, n_positions=16, n_embd=32, n_layer=1, n_head=2, use_cache=False,
    bos_token_id=0, eos_token_id=0,
)
model = transformers.GPT2LMHeadModel(config).train()
ids = torch.randint(0, 90, (3, 12))
optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
"""
_LLAMA = """
import torch, transformers
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=90, hidden_size=32, intermediate_size=48, num_hidden_layers=1,
    num_attention_heads=4, num_key_value_heads=2, use_cache=False,
)
model = transformers.LlamaForCausalLM(config).to(torch.bfloat16).train()
ids = torch.randint(0, 90, (3, 12))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
"""
_RESNET = """
import torch, transformers
torch.manual_seed(0)
config = transformers.ResNetConfig(
    layer_type="basic", depths=[1, 1], hidden_sizes=[8, 16], embedding_size=8, num_labels=10
)
model = transformers.ResNetForImageClassification(config).train()
images, labels = torch.randn(4, 3, 32, 32), torch.randint(0, 10, (4,))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
"""
_DISTILGPT2 = "import torch, workloads\nmodel, ids = workloads.distilgpt2()\nmodel.train()"
_TENSORS = """
import torch, torch.nn.functional as F
x, w, long = torch.randn(24, 64), torch.randn(64, 48), torch.randn(100_000)
rows, q = torch.randint(0, 24, (24,)), torch.randn(1, 2, 128, 16)
"""
_OTHERS = """
a = x.cumsum(1), long.sum(), long.var(), x.sort(1), x.argmax(1), x.t().contiguous() + 1
b = torch.randn_like(x) * x, torch.randint(0, 9, (50,)), x.index_add(0, rows, x), x[rows].tril()
a, b, torch.cat([x.sin(), x.cos()]), F.interpolate(q, scale_factor=2.0, mode="bilinear")
"""
_TEMPLATES = """
torch.compile(lambda: (x @ w).relu(), mode="max-autotune-no-cudagraphs")()
"""
_FLEX = """
from torch.nn.attention.flex_attention import flex_attention
flex_attention(q, q, q, score_mod=lambda score, b, h, i, j: score + (i - j) * 0.1)
"""
_LANGUAGE = "model(ids, labels=ids).loss"

# Each has a cell that sets up, flags for %%kernels, and the cell to trace.
PROGRAMS = {
    "GPT-2, AdamW": (_GPT2, "", _STEP.format(_LANGUAGE)),
    "GPT-2, dynamic sizes": (_GPT2, "--dynamic ids:0,ids:1", f"{_LANGUAGE}.backward()"),
    "Llama, bfloat16, SGD": (_LLAMA, "", _STEP.format(_LANGUAGE)),
    "ResNet, SGD": (_RESNET, "", _STEP.format("model(images, labels=labels).loss")),
    "distilgpt2": (_DISTILGPT2, "", f"{_LANGUAGE}.backward()"),
    "scans, sorts, scatters": (_TENSORS, "", _OTHERS),
    "a matmul template": (_TENSORS, "", _TEMPLATES),
    "FlexAttention": (_TENSORS, "", _FLEX),
}
_WRONG = "(({0}) * 0.875f + (({0}) == 0))"


def spoiled(cell):
    """Return a kernel's cell in which the last store is an eighth too small, or 1 for a 0."""
    magic, _, code = cell.partition("\n")
    code, *rest = re.split(r"(?=(?:#|//) The next cell)", code, maxsplit=1)
    if magic == "%%metal":
        stores = r"\] = static_cast<\w+>\((.*)\);|atomic_add\(.*<\w+>\((\w+)\)\);"
        *_, store = re.finditer(stores, code)
        start, end = store.span(store.lastindex)
        code = code[:start] + _WRONG.format(code[start:end]) + code[end:]
    else:
        tree = ast.parse(code)
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        stores = [c for c in calls if ast.unparse(c.func) in ("tl.store", "tl.atomic_add")]
        store = max(stores, key=lambda call: call.lineno)
        wrong = _WRONG.replace("f", "").format(ast.unparse(store.args[1]))
        store.args[1] = ast.parse(wrong, mode="eval").body
        code = ast.unparse(tree) + "\n"
    return "\n".join([magic, code, *rest])
