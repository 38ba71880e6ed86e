"""Hand-written Triton kernels in the usual style, as cells, each with its PyTorch wrapper."""

ADD = """%%triton
import torch

@triton.jit
def add_kernel(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    x = tl.load(x_ptr + offsets, mask=mask)
    y = tl.load(y_ptr + offsets, mask=mask)
    tl.store(out_ptr + offsets, x + y, mask=mask)

def add(x, y):
    out = torch.empty_like(x)
    grid = lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)
    add_kernel[grid](x, y, out, x.numel(), BLOCK=256)
    return out
"""

SOFTMAX = """%%triton
import torch

@triton.jit
def softmax_kernel(out_ptr, x_ptr, stride, rows, columns, BLOCK: tl.constexpr):
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=2):
        at = tl.arange(0, BLOCK)
        mask = at < columns
        x = tl.load(x_ptr + row * stride + at, mask=mask, other=-float("inf"))
        top = tl.exp(x.to(tl.float32) - tl.max(x, axis=0))
        tl.store(out_ptr + row * columns + at, top / tl.sum(top, axis=0), mask=mask)

def softmax(x):
    rows, columns = x.shape
    out = torch.empty((rows, columns), dtype=x.dtype, device=x.device)
    block = triton.next_power_of_2(columns)
    softmax_kernel[(min(rows, 8),)](out, x, x.stride(0), rows, columns, BLOCK=block, num_warps=8)
    return out
"""

MATMUL = """%%triton
import torch

@triton.jit
def positive(x):
    return x >= 0

@triton.jit
def leaky(x):
    return tl.where(positive(x), x, 0.01 * x)

@triton.autotune(
    configs=[
        triton.Config({"BM": 64, "BN": 64, "BK": 32, "GROUP": 8}, num_stages=4, num_warps=4),
        triton.Config({"BM": 128, "BN": 64, "BK": 64, "GROUP": 8}, num_stages=3, num_warps=8),
        triton.Config({"BM": 32, "BN": 64, "BK": 16, "GROUP": 2}, num_stages=5, num_warps=2),
    ],
    key=["M", "N", "K"],
)
@triton.heuristics({"EVEN": lambda args: args["K"] % args["BK"] == 0})
@triton.jit
def matmul_kernel(a_ptr, b_ptr, c_ptr, M, N, K, s_am, s_ak, s_bk, s_bn, LEAKY: tl.constexpr,
                  BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GROUP: tl.constexpr,
                  EVEN: tl.constexpr):
    pid = tl.program_id(0)
    in_group = GROUP * tl.cdiv(N, BN)
    first = pid // in_group * GROUP
    height = min(tl.cdiv(M, BM) - first, GROUP)
    rows = (first + pid % in_group % height) * BM + tl.arange(0, BM)
    columns = pid % in_group // height * BN + tl.arange(0, BN)
    ks = tl.arange(0, BK)
    a_ptrs = a_ptr + (rows % M)[:, None] * s_am + ks[None, :] * s_ak
    b_ptrs = b_ptr + ks[:, None] * s_bk + (columns % N)[None, :] * s_bn
    total = tl.zeros((BM, BN), dtype=tl.float32)
    for k in range(0, tl.cdiv(K, BK)):
        if EVEN:
            a = tl.load(a_ptrs)
            b = tl.load(b_ptrs)
        else:
            a = tl.load(a_ptrs, mask=ks[None, :] < K - k * BK, other=0.0)
            b = tl.load(b_ptrs, mask=ks[:, None] < K - k * BK, other=0.0)
        total = tl.dot(a, b, total)
        a_ptrs += BK * s_ak
        b_ptrs += BK * s_bk
    if LEAKY:
        total = leaky(total)
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(c_ptr + rows[:, None] * N + columns[None, :], total.to(c_ptr.dtype.element_ty), inside)

def matmul(a, b, leaky=False):
    (M, K), N = a.shape, b.shape[1]
    c = torch.empty((M, N), device=a.device, dtype=a.dtype)
    grid = lambda meta: (triton.cdiv(M, meta["BM"]) * triton.cdiv(N, meta["BN"]),)
    matmul_kernel[grid](a, b, c, M, N, K, *a.stride(), *b.stride(), LEAKY=leaky)
    return c
"""

LAYER_NORM = """%%triton
import torch

@triton.jit
def norm_forward(X, Y, W, B, Mean, Rstd, N, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    at = tl.arange(0, BLOCK)
    mask = at < N
    x = tl.load(X + row * N + at, mask=mask, other=0.0).to(tl.float32)
    mean = tl.sum(x, axis=0) / N
    centred = tl.where(mask, x - mean, 0.0)
    rstd = 1 / tl.sqrt(tl.sum(centred * centred, axis=0) / N + eps)
    tl.store(Mean + row, mean)
    tl.store(Rstd + row, rstd)
    y = centred * rstd * tl.load(W + at, mask=mask) + tl.load(B + at, mask=mask)
    tl.store(Y + row * N + at, y, mask=mask)

@triton.jit
def norm_backward(DX, DY, DW, DB, X, W, Mean, Rstd, Locks, N, GROUPS: tl.constexpr,
                  BLOCK: tl.constexpr):
    row = tl.program_id(0)
    at = tl.arange(0, BLOCK)
    mask = at < N
    x = tl.load(X + row * N + at, mask=mask, other=0).to(tl.float32)
    dy = tl.load(DY + row * N + at, mask=mask, other=0).to(tl.float32)
    w = tl.load(W + at, mask=mask).to(tl.float32)
    rstd = tl.load(Rstd + row)
    normed = tl.where(mask, (x - tl.load(Mean + row)) * rstd, 0.0)
    wdy = tl.where(mask, w * dy, 0.0)
    dx = (wdy - (normed * tl.sum(normed * wdy, axis=0) + tl.sum(wdy, axis=0)) / N) * rstd
    tl.store(DX + row * N + at, dx, mask=mask)
    group = row % GROUPS
    lock, count = Locks + group, Locks + GROUPS + group
    dw, db = dy * normed, dy
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    if tl.load(count) == 0:
        tl.atomic_xchg(count, 1)
    else:
        dw += tl.load(DW + group * N + at, mask=mask)
        db += tl.load(DB + group * N + at, mask=mask)
    tl.store(DW + group * N + at, dw, mask=mask)
    tl.store(DB + group * N + at, db, mask=mask)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)

class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        assert x.is_contiguous()
        rows, N = x.numel() // x.shape[-1], x.shape[-1]
        y = torch.empty_like(x)
        mean = torch.empty(rows, dtype=torch.float32, device=x.device)
        rstd = torch.empty_like(mean)
        block = triton.next_power_of_2(N)
        norm_forward[(rows,)](x, y, weight, bias, mean, rstd, N, 1e-5, BLOCK=block)
        ctx.save_for_backward(x, weight, mean, rstd)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, mean, rstd = ctx.saved_tensors
        rows, N = mean.numel(), x.shape[-1]
        locks = torch.zeros(8, dtype=torch.int32, device=x.device)
        dw = torch.zeros((4, N), dtype=torch.float32, device=x.device)
        db, dx = torch.zeros_like(dw), torch.empty_like(x)
        norm_backward[(rows,)](dx, dy.contiguous(), dw, db, x, weight, mean, rstd, locks, N,
                               GROUPS=4, BLOCK=triton.next_power_of_2(N))
        return dx, dw.sum(0).to(x.dtype), db.sum(0).to(x.dtype)
"""

ATTENTION = """%%triton
import torch

LOG2_E = tl.constexpr(1.44269504)

@triton.jit
def attend(total, sums, tops, q, K, V, rows, low, high, length, scale, D: tl.constexpr,
           BN: tl.constexpr, MASKED: tl.constexpr):
    dims = tl.arange(0, D)
    for start in range(low, high, BN):
        start = tl.multiple_of(start, BN)
        columns = start + tl.arange(0, BN)
        at, inside = columns[:, None] * D + dims[None, :], columns[:, None] < length
        scores = tl.dot(q, tl.load(K + at, mask=inside).T) * (scale * LOG2_E)
        seen = columns[None, :] < length
        if MASKED:
            seen = seen & (rows[:, None] >= columns[None, :])
        scores = tl.where(seen, scores, -1.0e6)
        new_tops = tl.maximum(tops, tl.max(scores, 1))
        p = tl.math.exp2(scores - new_tops[:, None])
        shrink = tl.math.exp2(tops - new_tops)
        v = tl.load(V + at, mask=inside, other=0.0)
        total = tl.dot(p.to(v.dtype), v, total * shrink[:, None])
        sums, tops = sums * shrink + tl.sum(p, 1), new_tops
    return total, sums, tops

@triton.autotune([triton.Config({"BM": m, "BN": n}) for m, n in [(64, 32), (32, 16)]], ["length"])
@triton.jit
def attention_kernel(Q, K, V, Out, length, scale, D: tl.constexpr, CAUSAL: tl.constexpr,
                     BM: tl.constexpr, BN: tl.constexpr):
    tl.static_assert(BN <= BM)
    scale = tl.cast(scale, tl.float32)  # torch.compile 2.11 passes a float as float64
    first, head = tl.program_id(0) * BM, tl.program_id(1).to(tl.int64) * length * D
    rows = first + tl.arange(0, BM)
    at = head + rows[:, None] * D + tl.arange(0, D)[None, :]
    q = tl.load(Q + at, mask=rows[:, None] < length)
    tops = tl.zeros([BM], dtype=tl.float32) - float("inf")
    sums = tl.zeros([BM], dtype=tl.float32)
    total = tl.zeros([BM, D], dtype=tl.float32)
    total, sums, tops = attend(total, sums, tops, q, K + head, V + head, rows, 0,
                               first if CAUSAL else length, length, scale, D, BN, False)
    if CAUSAL:
        total, sums, tops = attend(total, sums, tops, q, K + head, V + head, rows, first,
                                   first + BM, length, scale, D, BN, True)
    out = total / sums[:, None]
    tl.store(Out + at, out.to(Out.type.element_ty), mask=rows[:, None] < length)

def attention(q, k, v, causal):
    batch, heads, length, D = q.shape
    out = torch.empty_like(q)
    grid = lambda meta: (triton.cdiv(length, meta["BM"]), batch * heads)
    attention_kernel[grid](q, k, v, out, length, D**-0.5, D=D, CAUSAL=causal)
    return out
"""
