"""The matrix product behind every linear layer on a CPU, by the fastest route that the CPU has."""

from __future__ import annotations

import functools
from typing import Sequence

import torch
from torch import Tensor

from ipu_lm.backends.torch.kernels import library
from ipu_lm.core.cpu import this_cpu

# oneDNN compiles a kernel for each shape that it meets, so it gets only multiples of this.
_TOKEN_MULTIPLE = 32


@functools.lru_cache(maxsize=None)
def uses_own_kernel(dtype: torch.dtype) -> bool:
    """Choose between product.c and torch. No timing decides, so a machine's choice never varies."""
    if dtype not in library.FLOAT_TYPES or not library.load():
        return False
    cpu = this_cpu()
    if dtype == torch.float32:  # torch's MKL holds back on other makers' x86.
        return "avx2" in cpu.features and cpu.vendor != "GenuineIntel"
    if not cpu.has_bfloat16:  # Widening is far quicker than torch's emulation.
        return True
    return "amx_bf16" not in cpu.features and bool(library.call("multiplies_bfloat16"))


def route(dtype: torch.dtype) -> str:
    """Whose product a run uses, for its log."""
    whose = "ipu-lm's" if uses_own_kernel(dtype) else "torch's"
    return f"Matrix products: {whose} kernel, on {this_cpu().name}"


def product(
    left: Tensor, right: Tensor, bias: Tensor | None = None, more: Sequence[Tensor] = ()
) -> Tensor:
    """`left @ right + bias`, where `right` is a matrix of the same type. The result is no view.

    `more` is two matrices whose product is added, as if they extended the others' depth.
    """
    result = left.new_empty(*left.shape[:-1], right.shape[1])
    rows, out = left.reshape(-1, len(right)), result.view(-1, right.shape[1])
    if uses_own_kernel(left.dtype):
        start = None if bias is None else bias.float().contiguous().expand(out.shape)
        _multiply(out, start, rows, right, *more)
        return result
    if left.dtype == torch.bfloat16 and len(rows) % _TOKEN_MULTIPLE:
        out.copy_(product(_padded(rows), right, bias)[: len(rows)])
    elif bias is None:
        torch.mm(rows, right, out=out)
    else:
        torch.addmm(bias, rows, right, out=out)
    if more:
        out.addmm_(*more)
    return result


def add_product(total: Tensor, first: Tensor, second: Tensor) -> None:
    """Add `first.T @ second` to the float32 matrix `total`, which may be transposed."""
    if not total.is_contiguous():
        total, first, second = total.t(), second, first
    if uses_own_kernel(first.dtype) and total.is_contiguous():
        _multiply(total, total, first.t(), second)
    elif first.dtype == total.dtype:
        total.addmm_(first.t(), second)
    else:
        total.add_(_padded(first).t() @ _padded(second))


def _multiply(result: Tensor, start: Tensor | None, *matrices: Tensor) -> None:
    usable = (each if 1 in each.stride() else each.contiguous() for each in matrices)
    operands, threads = (*usable, None, None)[:4], torch.get_num_threads()
    words = library.call("product_scratch", result, *operands, threads)
    scratch = result.new_empty(words, dtype=torch.float32)
    library.call("product", result, *operands, start, scratch, threads)


def _padded(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows.new_zeros(-len(rows) % _TOKEN_MULTIPLE, rows.shape[1])])
