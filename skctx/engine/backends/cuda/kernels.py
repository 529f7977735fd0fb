"""Three Triton kernels, each with its launcher.

No kernel is autotuned or specialized on the size of a batch. So a model compiles each kernel once or twice, and the
self-check runs the same binaries as every later call.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from skctx.engine.backends.attention import AttentionOptions

TOKEN_MULTIPLE = 64  # the attention kernel needs a token count that is a multiple of this
WEIGHT_SCALE, LOW_SCALE = tl.constexpr(2.0**8), tl.constexpr(2.0**11)
_NO_LIMIT = 2**30
_BLOCK_SIZE = 1024  # values per program of the elementwise kernels
_TILE_BYTES = 2**14  # of one tile of queries, keys or values, so that the kernel fits in 99 KB of shared memory


def split_operand(x: Tensor, bias: Tensor | None = None, *, gelu: bool = False) -> Tensor:
    """(tokens, width) in float32 -> (tokens, 3 * width) in float16: [LOW_SCALE * low, high, high].

    high + low = gelu(x + bias) / WEIGHT_SCALE, to 22 bits. See SplitLinear.
    """
    token_count, width = x.shape
    output = x.new_empty(token_count, 3 * width, dtype=torch.float16)
    block_width = min(_BLOCK_SIZE, triton.next_power_of_2(width))
    block_tokens = _BLOCK_SIZE // block_width
    grid = triton.cdiv(token_count, block_tokens), triton.cdiv(width, block_width)
    arguments = x.contiguous(), bias, output, token_count, width, block_tokens, block_width, gelu
    launch_kernel(_split_kernel, grid, *arguments, num_warps=4)
    return output


def add_layer_norm(x: Tensor, bias: Tensor, residual: Tensor, norm: nn.LayerNorm) -> Tensor:
    """norm(x + bias + residual), written to `x`. Both `x` and `residual` are contiguous, of shape (tokens, width)."""
    (token_count, width), block_width = x.shape, triton.next_power_of_2(x.shape[1])
    block_tokens = max(1, _BLOCK_SIZE // block_width)
    arguments = x, bias, residual, norm.weight, norm.bias, norm.eps, token_count, width, block_tokens, block_width
    grid = (triton.cdiv(token_count, block_tokens),)
    launch_kernel(_add_norm_kernel, grid, *arguments, num_warps=block_tokens * block_width // 512)
    return x


def compute_attention(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, options: AttentionOptions) -> Tensor:
    """q is (tokens, heads, head_dim), and k and v may have fewer heads. `bounds` is the (2, tokens) start and stop of
    each token's window.
    """
    token_count, head_count, head_dim = q.shape
    output, bias = q.new_empty(q.shape), options.position_bias
    head_block = max(16, triton.next_power_of_2(head_dim))
    block = max(16, min(TOKEN_MULTIPLE, _TILE_BYTES // (head_block * q.element_size())))
    left = _NO_LIMIT if options.sliding_window is None else options.sliding_window - 1
    q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
    launch_kernel(
        _attention_kernel,
        (token_count // block, head_count),
        *(q, k, v, output, bounds[0], bounds[1], bias),
        *(*q.stride()[:2], *k.stride()[:2], *v.stride()[:2]),
        *(options.scale or head_dim**-0.5, left, 0 if options.is_causal else left),
        *(head_count // k.shape[1], head_dim, head_block, block, 0 if bias is None else bias.shape[1] // 2),
        num_warps=4,
        num_stages=1 if q.dtype == torch.float32 else 2,
    )
    return output


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int) -> None:
    with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device
        kernel[grid](*arguments, **options, enable_fp_fusion=True)


@triton.jit(do_not_specialize=["token_count"])
def _split_kernel(
    x: tl.tensor, bias: tl.tensor, output: tl.tensor, token_count: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_WIDTH: tl.constexpr, GELU: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    columns = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    mask = (tokens < token_count) & (columns < WIDTH)
    values = tl.load(x + tokens * WIDTH + columns, mask)
    if bias is not None:
        values += tl.load(bias + columns, columns < WIDTH)
    if GELU:
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    values *= 1 / WEIGHT_SCALE
    high, pointers = values.to(tl.float16), output + tokens * 3 * WIDTH + columns
    tl.store(pointers, ((values - high.to(tl.float32)) * LOW_SCALE).to(tl.float16), mask)
    tl.store(pointers + WIDTH, high, mask)
    tl.store(pointers + 2 * WIDTH, high, mask)


@triton.jit(do_not_specialize=["token_count"])
def _add_norm_kernel(
    x: tl.tensor, bias: tl.tensor, residual: tl.tensor, weight: tl.tensor, shift: tl.tensor, eps: tl.tensor,
    token_count: tl.tensor, WIDTH: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]
    offsets, is_column = tokens * WIDTH + columns, columns < WIDTH
    mask = (tokens < token_count) & is_column
    values = tl.load(x + offsets, mask, 0).to(tl.float32) + tl.load(residual + offsets, mask, 0).to(tl.float32)
    values += tl.load(bias + columns, is_column, 0).to(tl.float32)
    deviations = tl.where(is_column, values - tl.sum(values, 1)[:, None] / WIDTH, 0)
    values = deviations * tl.rsqrt(tl.sum(deviations * deviations, 1)[:, None] / WIDTH + eps)
    values *= tl.load(weight + columns, is_column).to(tl.float32)
    tl.store(x + offsets, values + tl.load(shift + columns, is_column).to(tl.float32), mask)


@triton.jit(do_not_specialize=["left", "right"])
def _attention_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, output: tl.tensor,
    window_starts: tl.tensor, window_stops: tl.tensor, bias: tl.tensor,
    q_stride: tl.tensor, q_head_stride: tl.tensor,
    k_stride: tl.tensor, k_head_stride: tl.tensor,
    v_stride: tl.tensor, v_head_stride: tl.tensor,
    scale: tl.tensor, left: tl.tensor, right: tl.tensor,
    GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
    BIAS_RADIUS: tl.constexpr,
) -> None:  # fmt: skip
    """Online softmax (Milakov and Gimelshein 2018) for one head and BLOCK consecutive tokens of any windows.

    Token i attends to the tokens of its window from i - left to i + right. As a tile ignores the windows' boundaries,
    short windows need no padding, and the grid depends on the token count alone.
    """
    head, queries = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    starts = tl.maximum(tl.load(window_starts + queries).to(tl.int32), queries - left)
    stops = tl.minimum(tl.load(window_stops + queries).to(tl.int32), queries + right + 1)
    columns = tl.arange(0, HEAD_BLOCK)[None, :]
    is_column, query_rows = columns < HEAD_DIM, queries.to(tl.int64)[:, None]
    query = tl.load(q + query_rows * q_stride + head.to(tl.int64) * q_head_stride + columns, is_column, 0)
    k += (head // GROUP_SIZE).to(tl.int64) * k_head_stride
    v += (head // GROUP_SIZE).to(tl.int64) * v_head_stride

    # The maximum is finite at first, because a tile of keys may hold none of a query's window.
    maximum, total = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    result, last_stop = tl.zeros([BLOCK, HEAD_BLOCK], tl.float32), tl.max(stops)
    for first_key in range(tl.min(starts), last_stop, BLOCK):
        keys = first_key + tl.arange(0, BLOCK)
        key_rows, is_loaded = keys.to(tl.int64)[:, None], (keys[:, None] < last_stop) & is_column
        key = tl.load(k + key_rows * k_stride + columns, is_loaded, 0)
        scores = tl.dot(query, tl.trans(key), input_precision="tf32x3") * scale  # the precision is for float32 alone
        if bias is not None:
            distances = tl.minimum(tl.maximum(keys[None, :] - queries[:, None], -BIAS_RADIUS), BIAS_RADIUS)
            scores += tl.load(bias + head * (2 * BIAS_RADIUS + 1) + BIAS_RADIUS + distances).to(tl.float32)
        is_attended = (keys[None, :] >= starts[:, None]) & (keys[None, :] < stops[:, None])
        scores = tl.where(is_attended, scores, -float("inf"))
        previous_maximum, maximum = maximum, tl.maximum(maximum, tl.max(scores, 1))
        weights, decay = tl.exp(scores - maximum[:, None]), tl.exp(previous_maximum - maximum)
        total = total * decay + tl.sum(weights, 1)
        value = tl.load(v + key_rows * v_stride + columns, is_loaded, 0)
        result = result * decay[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="tf32x3")
    pointers = output + (query_rows * tl.num_programs(1) + head) * HEAD_DIM + columns
    tl.store(pointers, result / total[:, None], is_column)
