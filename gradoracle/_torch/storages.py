"""A tensor's storage as bytes, and a cheap way to tell whether they have changed."""

from typing import Any

import torch

from gradoracle._torch.layouts import Layout

_ROWS, _COLUMNS = 419, 421
"""The block of words that is summed along both axes. Negating a float64 adds 2⁶³, which an even
count of terms would cancel. Primes keep a tensor's own rows from lining up with these."""


def layout_of(tensor: Any) -> Layout:
    shape = tuple(tensor.shape)
    strides = tuple(stride if n > 1 else 0 for n, stride in zip(shape, tensor.stride()))
    flags = tensor.is_conj(), tensor.is_neg()
    return Layout(shape, strides, tensor.storage_offset(), tensor.dtype, *flags)


def axis_order(tensor: Any) -> list[int]:
    """A tensor's axes, from the outermost in memory."""
    return sorted(range(tensor.ndim), key=lambda k: -tensor.stride(k))


def covers_storage(tensor: Any) -> bool:
    """Whether a tensor holds each element of its storage exactly once."""
    return layout_of(tensor).covers(tensor.untyped_storage().nbytes())


def is_plain(tensor: Any) -> bool:
    """Whether a tensor is dense, and has a storage of its own."""
    ordinary = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    special = tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor() or tensor.is_meta
    return ordinary and tensor.layout == torch.strided and not special


def flat(tensor: Any, dtype: Any = None) -> Any:
    """A tensor's whole storage, by default as the widest integers that fill it."""
    storage = tensor.untyped_storage()
    dtype = dtype or (torch.uint8 if storage.nbytes() % 8 else torch.int64)
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(storage)


def fingerprint(tensor: Any) -> Any:
    """Integers on a tensor's device that change when its storage does.

    Each whole block gives the sums of its rows and of its columns, which are 0.5% of its
    size, and the rest is copied. A write goes unseen only if it cancels in every row and column.
    """
    words = flat(tensor)
    if not (summed := words.numel() // (_ROWS * _COLUMNS) * _ROWS * _COLUMNS):
        return words.clone()
    blocks = words[:summed].view(-1, _ROWS, _COLUMNS)
    sums = [blocks.sum(axis, dtype=words.dtype).ravel() for axis in (1, 2)]
    return torch.cat([*sums, words[summed:]])
