"""Matrix products, normalisation, dropout and attention."""

from __future__ import annotations

import math
from typing import Sequence

import torch

from ipu_lm.backends.popxl.builder import DeviceTensor
from ipu_lm.backends.popxl.rules.elementwise import where
from ipu_lm.backends.popxl.rules.table import Lowering, Operand, Unsupported, rule


@rule("matmul", "bmm", "mm")
def matmul(low: Lowering, input: Operand, other: Operand) -> DeviceTensor:
    """In float16 if either operand is, so that one float32 factor doesn't widen a whole layer."""
    if not any(low.on_device(each) and low.is_float(each) for each in (input, other)):
        raise Unsupported("of integers")
    half = any(low.on_device(each) and each.dtype == low.popxl.float16 for each in (input, other))
    dtype = low.popxl.float16 if half else low.popxl.float32
    return low.ops.matmul(
        low.tensor(input, dtype),
        low.tensor(other, dtype),
        available_memory_proportion=low.builder.target.ipu.available_memory_proportion[0],
    )


@rule("linear")
def linear(low: Lowering, input: Operand, weight: Operand, bias: Operand = None) -> DeviceTensor:
    tensor = low.tensor(input)
    rows = low.reshape(tensor, (math.prod(tensor.shape[:-1]), tensor.shape[-1]))
    product = matmul(low, rows, low.swap_axes(low.tensor(weight), 0, -1))
    if bias is not None:
        product = product + low.tensor(bias, product.dtype)
    return low.reshape(product, low.result.shape)


@rule("layer_norm")
def layer_norm(
    low: Lowering,
    input: Operand,
    normalized_shape: Sequence[int],
    weight: Operand = None,
    bias: Operand = None,
    eps: float = 1e-5,
) -> DeviceTensor:
    """PopXL's takes `[rows, width]` without checking, and needs a weight and a bias."""
    tensor, width = low.tensor(input), math.prod(normalized_shape)
    scale = low.tensor(torch.ones(width) if weight is None else weight, tensor.dtype)
    shift = low.tensor(torch.zeros(width) if bias is None else bias, tensor.dtype)
    rows = low.reshape(tensor, (tensor.nelms // width, width))
    normal = low.ops.layer_norm(
        rows, low.reshape(scale, (width,)), low.reshape(shift, (width,)), eps
    )
    return low.reshape(normal, tensor.shape)


@rule("dropout")
def dropout(
    low: Lowering, input: Operand, p: float = 0.5, training: bool = True, inplace: bool = False
) -> DeviceTensor:
    tensor = low.tensor(input)
    if not training or p == 0:
        return tensor
    if p == 1:
        return tensor * low.tensor(0, tensor.dtype)
    return low.ops.dropout(tensor, low.next_seed(), p)


@rule("scaled_dot_product_attention")
def attention(
    low: Lowering,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> DeviceTensor:
    query, factor = low.promote(query, query.shape[-1] ** -0.5 if scale is None else scale)
    scores = matmul(low, query * factor, low.swap_axes(low.tensor(key), -2, -1))
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        if attn_mask.dtype in (torch.bool, low.popxl.bool):
            scores = where(low, attn_mask, scores, torch.finfo(torch.float32).min / 2)
        else:
            scores = low.ops.add(*low.promote(scores, attn_mask))
    return matmul(low, dropout(low, low.ops.softmax(scores, scores.rank - 1), dropout_p), value)
