"""These are the programs of a hardware report. Each gives (fn, *args), on the default device."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

BF16 = torch.bfloat16


def r(*shape, dtype=torch.float32, grad=False):
    return torch.randn(*shape, dtype=dtype, requires_grad=grad)


def ids(high, *shape):
    return torch.randint(0, high, shape)


def rms_norm(x, g, w):
    return F.gelu((x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * g) @ w)


def attention(dtype, mask=None, **options):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q * 2, k, v, mask, **options).sin()

    return attend, *(r(2, 8, 128, 64, dtype=dtype, grad=True) for _ in range(3)), mask


def called(module, *args):
    return lambda *args: module(*args), *args


def convolutions():
    layers = [nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Conv2d(64, 128, 3), nn.AdaptiveAvgPool2d(1))


def encoder(dtype):
    layer = nn.TransformerEncoderLayer(256, 4, 512, 0.0, batch_first=True, dtype=dtype)
    return called(layer, r(8, 64, 256, dtype=dtype))


def autocast():
    layers = nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.Linear(256, 64))

    def forward(x):
        with torch.autocast(x.device.type, BF16):
            return layers(x).softmax(-1).pow(2).sum(-1)

    return forward, r(32, 256)


def gpt2():
    import transformers

    config = transformers.GPT2Config(n_layer=2, vocab_size=1024, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).eval()
    return lambda ids: model(ids).logits, ids(1024, 1, 32)


# A case with an input or parameter that requires grad includes its backward pass.
CASES = {
    "pointwise": lambda: (lambda x, y: torch.tanh(x) * y + 1, r(1000, 1000), r(1000)),
    "rms_norm": lambda: (rms_norm, r(64, 128), r(128), r(128, 256)),
    "rms_norm_grad": lambda: (rms_norm, r(64, 128, grad=True), r(128, grad=True), r(128, 256)),
    "split_sum": lambda: (lambda x: x.sum(), r(2**24)),
    "column_sum": lambda: (lambda x: x.sum(0), r(65536, 64)),
    "softmax": lambda: (lambda x: x.softmax(-1), r(64, 1000, grad=True)),
    "long_softmax": lambda: (lambda x: x.softmax(-1), r(32, 50_000, dtype=BF16)),
    "layer_norm": lambda: called(nn.LayerNorm(768), r(4096, 768, grad=True)),
    "rms_norm_module": lambda: called(nn.RMSNorm(1024), r(512, 1024, grad=True)),
    "group_norm": lambda: called(nn.GroupNorm(8, 64), r(4, 64, 16, 16, grad=True)),
    "transpose": lambda: (lambda x, y: x.t() + y, r(512, 1024), r(1024, 512)),
    "scan": lambda: (lambda x: x.cumsum(0), r(100_000)),
    "sort": lambda: (lambda x: x.sort(-1)[0] + x.topk(4)[0].sum(), r(64, 128)),
    "argmax": lambda: (lambda x: (x.argmax(1), x.var(0)), r(300, 500)),
    "cat": lambda: (lambda x, y: F.pad(torch.cat([x.exp(), y], 1), (1, 2)), r(9, 33), r(9, 7)),
    "gather": lambda: (lambda x, i: x[i].relu(), r(100, 64, grad=True), ids(100, 32)),
    "scatter": lambda: (lambda x, i, y: x.index_add(0, i, y), r(50, 8), ids(50, 200), r(200, 8)),
    "embedding": lambda: called(nn.Embedding(1000, 128), ids(1000, 8, 16)),
    "loss": lambda: (lambda x, y: F.cross_entropy(x, y), r(64, 1000, grad=True), ids(1000, 64)),
    "dropout": lambda: (lambda x: F.dropout(x, 0.1), r(256, 256, grad=True)),
    "in_place": lambda: (lambda x, y: x.mul_(0.9).add_(y, alpha=0.1), r(4096), r(4096)),
    "foreach": lambda: (lambda *xs: torch._foreach_add(xs, 1.0), r(100), r(30, 30), r(5000)),
    "small_products": lambda: (lambda a, b: (a @ b, a[:1] @ b[:, :1]), r(4, 8), r(8, 4)),
    "batched_product": lambda: (lambda a, b: (a @ b).relu(), r(8, 64, 32), r(8, 32, 64)),
    "float64": lambda: (lambda x: x.log().mean(1), r(64, 300, dtype=torch.float64)),
    "literal": lambda: (lambda x: x * torch.tensor([1.0, 2, 3, 5] * 4, device=x.device), r(8, 16)),
    "upsample": lambda: (lambda x: F.interpolate(x, None, 2, "bilinear"), r(2, 8, 16, 16)),
    "mlp": lambda: called(nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 8)), r(8, 64)),
    "convolutions": lambda: called(convolutions(), r(8, 3, 32, 32)),
    "attention_float32": lambda: attention(torch.float32),
    "attention_causal": lambda: attention(BF16, is_causal=True),
    "attention_masked": lambda: attention(BF16, r(128, 128) > 0),
    "attention_float32_masked": lambda: attention(torch.float32, r(128, 128) > 0),
    "encoder": lambda: encoder(torch.float32),
    "encoder_bfloat16": lambda: encoder(BF16),
    "autocast": autocast,
    "gpt2": gpt2,
}


def product(dtype, rows, inner, columns):
    return lambda: (torch.mm, r(rows, inner, dtype=dtype), r(inner, columns, dtype=dtype))


def causal(batch, length, size):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return lambda: (attend, *(r(batch, 32, length, size, dtype=BF16) for _ in range(3)))


def convolution(channels, side, window, groups):
    def make():
        image = r(32, channels, side, side, dtype=BF16).to(memory_format=torch.channels_last)
        weight = r(channels, channels // groups, window, window, dtype=BF16)
        return lambda x, w: F.conv2d(x, w, padding="same", groups=groups), image, weight

    return make


# These are large enough to keep a GPU busy. They are only timed, eagerly.
LARGE = {
    **{
        f"mm {name} {'x'.join(map(str, sizes))}": product(getattr(torch, name), *sizes)
        for name in ("bfloat16", "float16", "float32")
        for sizes in [(n, n, n) for n in (512, 1024, 2048, 4096)]
        + [(1, 4096, 14336), (64, 4096, 14336), (8192, 4096, 14336)]
    },
    **{
        f"causal attention bfloat16 {batch}x32x{length}x{size}": causal(batch, length, size)
        for batch, length in ((8, 512), (2, 2048), (1, 4096))
        for size in (64, 128)
    },
    **{
        f"conv2d bfloat16 32x{c}x{side}x{side}, window {w}, groups {g}": convolution(c, side, w, g)
        for c, side in ((64, 56), (256, 14))
        for w, g in ((1, 1), (3, 1), (3, c))
    },
}


def jax_cases():
    import jax
    import jax.numpy as jnp

    def layer(w, x):
        h = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
        return jax.nn.gelu(h @ w).sum()

    x, w = jnp.ones((512, 1024)), jnp.ones((1024, 1024))
    return {
        "jax softmax": (lambda x: jax.nn.softmax(x * 2), x),
        "jax layer": (layer, w, x),
        "jax layer gradient": (jax.grad(layer), w.astype("bfloat16"), x.astype("bfloat16")),
        "jax sort": (jnp.sort, w.ravel()),
    }


# dtype, head size, keys, key heads, mask, causal, dropout, training. There are 64 queries, 8 heads.
ATTENTION = [
    row
    for row in itertools.product(
        ("float32", "float16", "bfloat16", "float64"),
        (6, 36, 64, 128, 192, 256, 512),
        (1, 64, 100),
        (8, 2),
        (None, "bool", "float", "learned"),
        (False, True),
        (0.0, 0.1),
        (False, True),
    )
    if not (row[4] and row[5])
]


def attention_call(dtype, size, keys, heads, mask, causal, dropout, training):
    """The arguments of scaled_dot_product_attention."""
    options = {"dtype": getattr(torch, dtype), "requires_grad": training}
    q, k = torch.empty(2, 8, 64, size, **options), torch.empty(2, heads, keys, size, **options)
    if mask:
        kind = torch.bool if mask == "bool" else q.dtype
        mask = torch.empty(64, keys, dtype=kind, requires_grad=mask == "learned")
    return (q, k, k, mask, dropout, causal), {"enable_gqa": heads != 8}
