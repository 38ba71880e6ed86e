"""This module writes out operators that only a GPU has, in operators that the CPU has too.

They give a stand-in its values, and its shapes where PyTorch has no rule. A workspace holds what
the device's own kernel keeps there, as aten/src/ATen/native/cuda/RNN.cu describes it.
"""

from typing import Any

import torch

_aten = torch.ops.aten


def _biased(gates: Any, bias: Any) -> Any:
    return gates if bias is None else gates + bias


def _lstm_cell(of_input: Any, of_hidden: Any, cx: Any, bias: Any = None, other: Any = None) -> Any:
    i, f, g, o = (_biased(of_input, bias) + _biased(of_hidden, other)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    return o * cy.tanh(), cy, torch.cat([i, f, g, o], 1)


def _lstm_cell_backward(d_hy: Any, d_cy: Any, cx: Any, cy: Any, gates: Any, has_bias: bool) -> Any:
    (i, f, g, o), squashed = gates.chunk(4, 1), cy.tanh()
    d_hy = torch.zeros_like(cy) if d_hy is None else d_hy
    d_c = _biased(d_hy * o * (1 - squashed**2), d_cy)
    parts = d_c * g * i * (1 - i), d_c * cx * f * (1 - f), d_c * i * (1 - g**2)
    d_gates = torch.cat([*parts, d_hy * squashed * o * (1 - o)], 1)
    return d_gates, d_c * f, d_gates.sum(0) if has_bias else None


def _gru_cell(of_input: Any, of_hidden: Any, hx: Any, bias: Any = None, other: Any = None) -> Any:
    (ir, iz, new), (hr, hz, hn) = (
        _biased(*pair).chunk(3, 1) for pair in ((of_input, bias), (of_hidden, other))
    )
    r, z = (ir + hr).sigmoid(), (iz + hz).sigmoid()
    n = (new + r * hn).tanh()
    return n + z * (hx - n), torch.cat([r, z, n, hx, hn], 1)


def _gru_cell_backward(d_hy: Any, workspace: Any, has_bias: bool) -> Any:
    r, z, n, hx, hn = workspace.chunk(5, 1)
    d_n = d_hy * (1 - z) * (1 - n**2)
    shared = d_n * hn * r * (1 - r), d_hy * (hx - n) * z * (1 - z)
    gates = torch.cat([*shared, d_n], 1), torch.cat([*shared, d_n * r], 1)
    return *gates, d_hy * z, *(each.sum(0) if has_bias else None for each in gates)


def _linear_backward(x: Any, d_y: Any, weight: Any, wanted: list[bool]) -> Any:
    rows, d_rows = x.reshape(-1, x.shape[-1]), d_y.reshape(-1, weight.shape[0])
    return d_y @ weight if wanted[0] else None, d_rows.t() @ rows, d_rows.sum(0)


def _max_pool2d_backward(
    d_y: Any,
    x: Any,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Any:
    window = size, stride, padding, dilation, ceil_mode
    indices = _aten.max_pool2d_with_indices(x, *window)[1]
    return _aten.max_pool2d_with_indices_backward(d_y, x, *window, indices)


def _miopen_batch_norm(*args: Any) -> Any:
    return _aten.native_batch_norm(*args)


def _along_channels(x: Any, *values: Any) -> list[Any]:
    return [each if each is None else each.view(-1, *[1] * (x.dim() - 2)) for each in values]


def _others(x: Any) -> list[int]:
    return [0, *range(2, x.dim())]


def _statistics(x: Any, eps: float) -> Any:
    """This and the next four are the steps of SyncBatchNorm, between which the ranks exchange."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, _others(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _joint_statistics(x: Any, means: Any, scales: Any, *rest: Any) -> Any:
    running_mean, running_variance, momentum, eps, counts = rest
    total = counts.sum(dtype=means.dtype)
    shares = counts[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (scales**-2 - eps + (means - mean) ** 2)).sum(0)
    for old, new in (running_mean, mean), (running_variance, variance * total / (total - 1)):
        if old is not None:
            old.lerp_(new.to(old.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalized(x: Any, weight: Any, bias: Any, mean: Any, scale: Any, eps: float) -> Any:
    bias, mean, scale = _along_channels(x, bias, mean, scale if weight is None else scale * weight)
    return _biased((x - mean) * scale, bias).to(x.dtype)


def _gradient_sums(d_y: Any, x: Any, mean: Any, scale: Any, weight: Any, *wanted: bool) -> Any:
    plain = d_y.sum(_others(x), dtype=mean.dtype)
    centred = (d_y * (x - _along_channels(x, mean)[0])).sum(_others(x))
    dtype = mean.dtype if weight is None else weight.dtype
    return plain, centred, (centred * scale).to(dtype), plain.to(dtype, copy=True)


def _normalized_backward(d_y: Any, x: Any, mean: Any, scale: Any, weight: Any, *sums: Any) -> Any:
    plain, centred, counts = sums
    factors = plain / counts.sum(), centred * scale**2 / counts.sum()
    scale = scale if weight is None else scale * weight
    shift, slope, mean, scale = _along_channels(x, *factors, mean, scale)
    return ((d_y - shift - (x - mean) * slope) * scale).to(x.dtype)


FORMS: dict[str, Any] = {
    "aten::_thnn_fused_lstm_cell": _lstm_cell,
    "aten::_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "aten::_thnn_fused_gru_cell": _gru_cell,
    "aten::_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "aten::linear_backward": _linear_backward,
    "aten::max_pool2d_backward": _max_pool2d_backward,
    "aten::miopen_batch_norm": _miopen_batch_norm,
    "aten::batch_norm_stats": _statistics,
    "aten::batch_norm_gather_stats_with_counts": _joint_statistics,
    "aten::batch_norm_elemt": _normalized,
    "aten::batch_norm_backward_reduce": _gradient_sums,
    "aten::batch_norm_backward_elemt": _normalized_backward,
}
