"""Two real models, for tests and benchmarks."""

import re


def distilgpt2():
    """The pretrained model and an input for `model(ids).logits`."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    model.config.use_cache = False
    return model, torch.randint(0, 50_000, (1, 32), generator=torch.Generator().manual_seed(0))


def jax_transformer(layers=12, width=256, heads=4, tokens=64):
    """A transformer's loss, and arguments for `jax.grad(loss)(params, x)`."""
    import jax
    import jax.numpy as jnp

    def norm(x, gain):
        return (
            (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * gain
        )

    def block(p, x):
        q, k, v = (
            a.reshape(tokens, heads, -1) for a in jnp.split(norm(x, p["g1"]) @ p["qkv"], 3, -1)
        )
        scores = jnp.einsum("thd,shd->hts", q, k) / (width // heads) ** 0.5
        weights = jax.nn.softmax(
            jnp.where(jnp.tril(jnp.ones((tokens, tokens), bool)), scores, -1e9)
        )
        x = x + jnp.einsum("hts,shd->thd", weights, v).reshape(tokens, width) @ p["o"]
        return x + jax.nn.gelu(norm(x, p["g2"]) @ p["w1"]) @ p["w2"]

    def loss(params, x):
        for p in params:
            x = block(p, x)
        return (x**2).mean()

    shapes = {"g1": (width,), "g2": (width,), "qkv": (width, 3 * width), "o": (width, width)}
    shapes |= {"w1": (width, 4 * width), "w2": (4 * width, width)}
    keys = iter(jax.random.split(jax.random.key(0), layers * len(shapes) + 1))
    params = [
        {name: 0.05 * jax.random.normal(next(keys), shape) for name, shape in shapes.items()}
        for _ in range(layers)
    ]
    return loss, params, jax.random.normal(next(keys), (tokens, width))


def linked_lines(kernels):
    """How many of these kernels' computing lines link to source, and how many there are.

    A line computes if it uses one of Inductor's temporaries, or a kernel's argument by its index.
    """

    computes = re.compile(r"tmp_?(acc_?)?\d|(in|out)_ptr\d+ ?[+\[]")
    lines = [
        any(origin.places for origin in kernel.links.get(number, ()))
        for kernel in kernels
        for number, text in enumerate(kernel.text.split("\n"), 1)
        if computes.search(text)
    ]
    return sum(lines), len(lines)
