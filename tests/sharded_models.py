"""These are models under FSDP, tensor parallelism and DDP, for real ranks and for fake ones."""

import collections

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

EIGHT_B = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
EIGHT_B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 32}
LLAMA_STEP = """
loss = model(ids.cuda(), labels=ids.cuda()).loss
loss.backward()
optimizer.step()
optimizer.zero_grad()
"""


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, 2 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        return x + self.down(torch.relu(self.up(x)))


class Net(nn.Module):
    def __init__(self, width=16, layers=3):
        super().__init__()
        self.layers = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Linear(width, 8, bias=False)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def split(net, mesh):
    """Apply tensor parallelism."""
    for layer in net.layers:
        parallelize_module(layer, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return net


def shard(net, mesh, **options):
    for layer in net.layers:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(net, mesh=mesh, **options)


class LanguageModel(Net):
    def __init__(self):
        super().__init__(layers=2)
        self.embedding, self.norm = nn.Embedding(64, 16), nn.RMSNorm(16)
        self.head = nn.Linear(16, 64, bias=False)

    def forward(self, ids):
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


def language_model(mesh):
    """Split the vocabulary and the sequence too, and checkpoint each layer."""
    model, tp = LanguageModel(), mesh["tp"]
    plan = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "layers.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "layers.*.down": RowwiseParallel(output_layouts=Shard(1)),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }
    parallelize_module(model, tp, plan)
    model.layers = nn.ModuleList(map(checkpoint_wrapper, model.layers))
    return shard(model, mesh["dp"])


def by_kind(by_operator):
    """Return the counts of torch's operators by kernelext's names."""
    counts = collections.Counter()
    for op, count in by_operator.items():
        kinds = ("all-reduce", "all-gather", "reduce-scatter", "broadcast")
        (kind,) = (k for k in kinds if k.replace("-", "") in str(op).replace("_", ""))
        counts[kind] += count
    return counts


def llama(mesh, **sizes):
    """Return a Llama on `meta`, under FSDP and, if the mesh has a "tp" axis, tensor parallelism."""
    import transformers

    with torch.device("meta"):
        config = transformers.LlamaConfig(**EIGHT_B | sizes, use_cache=False)
        model = transformers.LlamaForCausalLM(config)
    columns = "self_attn.q_proj self_attn.k_proj self_attn.v_proj mlp.gate_proj mlp.up_proj"
    plan = {name: ColwiseParallel() for name in columns.split()}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for layer in model.model.layers:
        if "tp" in mesh.mesh_dim_names:
            parallelize_module(layer, mesh["tp"], plan)
        fully_shard(layer, mesh=mesh["dp"], mp_policy=policy)
    return fully_shard(model, mesh=mesh["dp"], mp_policy=policy)


def counted(trace):
    return collections.Counter(
        (c.kind, c.nbytes, c.group) for c in trace.collectives for _ in range(c.runs)
    )


def kinds(trace):
    return {finding.kind for finding in trace.findings} - {"collective"}
