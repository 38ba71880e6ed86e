"""Other people's models, used as their own manuals use them: the cell that sets up, and the cell.

A setup reads `full`. If it is false, the model is tiny and random, and nothing is downloaded.
"""

from typing import NamedTuple

import numpy as np


class Program(NamedTuple):
    setup: str
    cell: str
    computed: str = ""  # an expression for the list of arrays that the cell has computed

    def values(self, names):
        return [np.asarray(each).copy() for each in eval(self.computed, names)]


def error(ours, plain):
    """The largest difference, relative to the largest element of its array."""
    errors = [0.0]
    for a, b in zip(ours, plain, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = a.astype(float), b.astype(float)
        errors.append(np.abs(a - b).max() / max(np.abs(b).max(), 1e-2))
    return float(np.max(errors))


RESNET = Program(
    """
import torch
from transformers import ResNetConfig, ResNetForImageClassification
torch.manual_seed(0)
sizes = dict(depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000)
tiny = dict(depths=[1, 1], hidden_sizes=[8, 16], embedding_size=8, num_labels=10)
config = ResNetConfig(layer_type="basic", **(sizes if full else tiny))
model = ResNetForImageClassification(config).eval()
inputs = {"pixel_values": torch.randn(1, 3, *[224 if full else 32] * 2)}
""",
    """
with torch.no_grad():
    outputs = model(**inputs)
outputs
""",
    "[outputs.logits]",
)

BERT = Program(
    """
import torch
from transformers import AutoModel, AutoTokenizer, BatchEncoding, BertConfig
torch.manual_seed(0)
if full:
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    model = AutoModel.from_pretrained("google-bert/bert-base-uncased")
    texts = ["Kernels are fused.", "A longer sentence pads the first one."]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
else:
    config = BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    model = AutoModel.from_config(config).eval()
    ids = torch.tensor([[1, 7, 2, 0, 0], [1, 9, 8, 7, 2]])
    inputs = BatchEncoding(dict(input_ids=ids, token_type_ids=0 * ids, attention_mask=(ids > 0).long()))
""",
    """
with torch.no_grad():
    outputs = model(**inputs)
outputs
""",
    "[outputs.last_hidden_state, outputs.pooler_output]",
)

WHISPER = Program(
    """
import numpy as np, torch
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration
torch.manual_seed(0)
if full:
    model = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
else:
    config = WhisperConfig(
        vocab_size=50, d_model=16, encoder_layers=1, decoder_layers=1, encoder_attention_heads=2,
        decoder_attention_heads=2, encoder_ffn_dim=32, decoder_ffn_dim=32, max_source_positions=50,
        pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1,
    )
    model = WhisperForConditionalGeneration(config).eval()
extractor = WhisperFeatureExtractor(chunk_length=30 if full else 1)
inputs = extractor(np.sin(np.arange(16000) / 9), sampling_rate=16000, return_tensors="pt")
decoder_input_ids = torch.tensor([[1, 1]]) * model.config.decoder_start_token_id
""",
    """
with torch.no_grad():
    outputs = model(**inputs, decoder_input_ids=decoder_input_ids)
outputs
""",
    "[outputs.logits, outputs.past_key_values.cross_attention_cache.layers[0].keys]",
)

LLAMA = Program(
    """
import torch
from transformers import AutoModelForCausalLM, LlamaConfig
config = LlamaConfig(num_hidden_layers=32 if full else 1)  # the defaults are the 7B model's
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    input_ids = torch.zeros(1, 512, dtype=torch.long)
""",
    """
with torch.no_grad():
    logits = model(input_ids).logits
""",
)

FLAX = Program(
    """
import jax, jax.numpy as jnp, optax
from flax import nnx

class CNN(nnx.Module):
    def __init__(self, width, *, rngs):
        self.conv = nnx.Conv(1, width, kernel_size=(3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(width, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.hidden = nnx.Linear(width * (side // 2) ** 2, 8 * width, rngs=rngs)
        self.out = nnx.Linear(8 * width, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.dropout(self.norm(self.conv(x))))
        x = nnx.avg_pool(x, window_shape=(2, 2), strides=(2, 2))
        return self.out(nnx.gelu(self.hidden(x.reshape(len(x), -1))))

def loss_fn(model, batch):
    logits = model(batch["image"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

@nnx.jit
def train_step(model, optimizer, metrics, batch):
    loss, grads = nnx.value_and_grad(loss_fn)(model, batch)
    metrics.update(loss=loss)
    optimizer.update(model, grads)
    return loss

width, side, size = (32, 28, 32) if full else (2, 4, 3)
model = CNN(width, rngs=nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adamw(5e-3, eps=1e-3), wrt=nnx.Param)
metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))
batch = {"image": jax.random.normal(jax.random.key(1), (size, side, side, 1)), "label": jnp.arange(size) % 10}
""",
    """
loss = train_step(model, optimizer, metrics, batch)
""",
    "jax.tree.leaves([loss, nnx.state((model, optimizer, metrics), nnx.Not(nnx.RngKey))])",
)

EQUINOX = Program(
    """
import equinox as eqx, jax, jax.numpy as jnp, optax

class Block(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    norm: eqx.nn.BatchNorm
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout

    def __init__(self, width, key):
        first, second = jax.random.split(key)
        self.attention = eqx.nn.MultiheadAttention(2, width, key=first)
        self.norm = eqx.nn.BatchNorm(width, axis_name="batch", mode="batch")
        self.mlp = eqx.nn.MLP(width, 10, 4 * width, 2, activation=jax.nn.gelu, key=second)
        self.dropout = eqx.nn.Dropout(0.1)

    def __call__(self, x, state, key):
        x = x + self.dropout(self.attention(x, x, x), key=key)
        x, state = self.norm(x.T, state)
        return self.mlp(x.mean(1)), state

def loss_fn(model, state, x, y, key):
    batched = jax.vmap(model, axis_name="batch", in_axes=(0, None, 0), out_axes=(0, None))
    logits, state = batched(x, state, jax.random.split(key, len(x)))
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), state

@eqx.filter_jit
def make_step(model, state, opt_state, x, y, key):
    grads, state = eqx.filter_grad(loss_fn, has_aux=True)(model, state, x, y, key)
    updates, opt_state = optim.update(grads, opt_state, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, updates), state, opt_state

width, length, size = (128, 64, 32) if full else (4, 3, 2)
key = jax.random.key(0)
model, state = eqx.nn.make_with_state(Block)(width, key)
optim = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4, eps=1e-3))
opt_state = optim.init(eqx.filter(model, eqx.is_array))
x, y = jax.random.normal(key, (size, length, width)), jnp.arange(size) % 10
""",
    """
model, state, opt_state = make_step(model, state, opt_state, x, y, key)
""",
    "jax.tree.leaves(eqx.filter((model, state, opt_state), eqx.is_array))",
)

DIFFRAX = Program(
    """
import diffrax, jax, jax.numpy as jnp

def field(t, y, rates):
    prey, predators = y
    meetings = prey * predators
    return jnp.stack([rates[0] * prey - rates[1] * meetings, rates[3] * meetings - rates[2] * predators])

def loss_fn(rates, y0):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field), diffrax.Tsit5() if full else diffrax.Heun(), 0, ts[-1], 0.1, y0, args=rates,
        saveat=diffrax.SaveAt(ts=ts), stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-6),
    )
    return jnp.mean(solution.ys**2), solution

ts = jnp.linspace(0, 140, 1000) if full else jnp.linspace(0, 5, 4)
rates, y0 = jnp.array([0.1, 0.02, 0.4, 0.02]), jnp.array([10.0, 10.0])
""",
    """
(loss, solution), grads = jax.value_and_grad(loss_fn, has_aux=True)(rates, y0)
""",
    "[loss, grads, solution.ts, solution.ys]",
)
