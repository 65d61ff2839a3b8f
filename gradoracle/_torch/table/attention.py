"""Fused attention. The kernels differ in their layouts, and in where a causal mask is aligned.

With L queries and S keys, a mask aligned at the upper left puts query i beside key i. One aligned
at the lower right puts it beside key i + S − L. No lowering can know a kernel's dropout mask.
"""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradoracle._catalogue import lookup
from gradoracle._torch.table import lowers


def _has_no_dropout(named: Mapping[str, Any]) -> bool:
    return not named.get("dropout_p")


def _in_band(
    q: Array,
    k: Array,
    v: Array,
    *,
    shift: int,
    before: int | None,
    after: int | None,
    bias: Array | None = None,
    scale: float | None,
) -> Array:
    """Attention in which query i sees the keys from i + shift − before to i + shift + after."""
    if before is None and (after is None or shift + after == 0):
        return lookup("attention")(q, k, v, bias, is_causal=after is not None, scale=scale)
    rows, columns = (lax.iota(np.int64, x.shape[-2]) for x in (q, k))
    ahead = columns - rows[:, None] - shift
    visible = jnp.full(ahead.shape, True) if before is None else ahead >= -before
    visible = visible if after is None else visible & (ahead <= after)
    mask = visible if bias is None else jnp.where(visible, bias, -np.inf)
    return lookup("attention")(q, k, v, mask, scale=scale)


def _by_sequence(
    attend: Callable[[Array, Array, Array], Array],
    tensors: tuple[Array, Array, Array],
    query_starts: np.ndarray | None,
    key_starts: np.ndarray | None,
    key_counts: np.ndarray | None = None,
) -> Array:
    """Apply `attend`, which takes heads before tokens, to tensors of (…, tokens, heads, features).

    Where starts are given, several sequences are packed along the axis of tokens.
    """
    q, k, v = (x.swapaxes(-3, -2) for x in tensors)
    if query_starts is None or key_starts is None:
        return attend(q, k, v).swapaxes(-3, -2)

    def zeros(tokens: int) -> Array:
        return jnp.zeros((*q.shape[:-2], tokens, v.shape[-1]), v.dtype)

    counts = np.diff(key_starts) if key_counts is None else key_counts
    parts = [zeros(query_starts[0])]
    for (first, last), start, count in zip(pairwise(query_starts), key_starts, counts):
        keys, values = (x[..., start : start + count, :] for x in (k, v))
        is_empty = first == last or not count
        parts.append(
            zeros(last - first) if is_empty else attend(q[..., first:last, :], keys, values)
        )
    parts.append(zeros(q.shape[-2] - query_starts[-1]))
    return jnp.concatenate([x for x in parts if x.size], -2).swapaxes(-3, -2)


def _descaled(tensors: tuple[Array, ...], factors: tuple[Any, ...], heads_axis: int) -> Any:
    """float8 tensors times their factors, of which there is one for each batch and key head."""

    def descale(x: Array, factor: Array) -> Array:
        factor = jnp.repeat(factor, x.shape[heads_axis] // factor.shape[1], 1)
        return x * jnp.expand_dims(factor, (3 - heads_axis, 3))

    return tuple(x if f is None else descale(x, f) for x, f in zip(tensors, factors))


@lowers("_scaled_dot_product_flash_attention_for_cpu", outputs=1)
def _cpu(
    q: Array,
    k: Array,
    v: Array,
    is_causal: bool = False,
    attn_mask: Array | None = None,
    scale: float | None = None,
) -> Array:
    return lookup("attention")(q, k, v, attn_mask, is_causal=is_causal, scale=scale)


@lowers("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention", outputs=1)
@lowers("_scaled_dot_product_fused_attention_overrideable", outputs=1)
def _upper_left(
    q: Array,
    k: Array,
    v: Array,
    attn_bias: Array | None = None,
    compute_log_sumexp: bool = False,
    is_causal: bool = False,
    scale: float | None = None,
) -> Array:
    return lookup("attention")(q, k, v, attn_bias, is_causal=is_causal, scale=scale)


@lowers("_scaled_dot_product_flash_attention", outputs=1)
def _flash(
    q: Array,
    k: Array,
    v: Array,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Array:
    """FlashAttention aligns its mask at the lower right."""
    q, k, v = _descaled((q, k, v), (q_descale, k_descale, v_descale), heads_axis=1)
    shift, after = k.shape[-2] - q.shape[-2], 0 if is_causal else None
    return _in_band(q, k, v, shift=shift, before=None, after=after, scale=scale)


def _flash_is_known(named: Mapping[str, Any]) -> bool:
    """Packed sequences may have a length each, and dense ones may have float8 factors."""
    packed = named["cum_seq_q"] is not None
    unknown = ("q_descale", "k_descale", "v_descale") if packed else ("seqused_k",)
    return _has_no_dropout(named) and all(named.get(name) is None for name in unknown)


@lowers(
    "_flash_attention_forward",
    outputs=1,
    concrete="cum_seq_q cum_seq_k seqused_k",
    when=_flash_is_known,
)
def _flash_forward(
    q: Array,
    k: Array,
    v: Array,
    cum_seq_q: Any,
    cum_seq_k: Any,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Any = None,
    num_splits: int | None = None,
) -> Array:
    """A negative window size sets no limit, and `is_causal` overrides the right one."""
    sizes = window_size_left, 0 if is_causal else window_size_right
    before, after = (None if size is None or size < 0 else size for size in sizes)

    def attend(q: Array, k: Array, v: Array) -> Array:
        shift = k.shape[-2] - q.shape[-2]
        return _in_band(q, k, v, shift=shift, before=before, after=after, scale=scale)

    tensors = _descaled((q, k, v), (q_descale, k_descale, v_descale), heads_axis=2)
    return _by_sequence(attend, tensors, cum_seq_q, cum_seq_k, seqused_k)


def _dense_if_biased(bias: str, starts: str) -> Callable[[Mapping[str, Any]], bool]:
    """PyTorch does not say how a bias is shared among packed sequences."""
    return lambda named: _has_no_dropout(named) and (named[bias] is None or named[starts] is None)


_UNMASKED, _LOWER_RIGHT = 0, 2
"""Two values of `custom_mask_type`. The third, 1, is the upper left."""


@lowers(
    "_efficient_attention_forward",
    outputs=1,
    concrete="cu_seqlens_q cu_seqlens_k seqlen_k",
    when=_dense_if_biased("bias", "cu_seqlens_q"),
)
def _efficient_forward(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float,
    custom_mask_type: int,
    compute_log_sumexp: bool = False,
    scale: float | None = None,
    seqlen_k: Any = None,
    window_size: int | None = None,
) -> Array:
    """The window counts the key beside the query too."""
    before = window_size - 1 if window_size and window_size > 0 else None
    after = None if custom_mask_type == _UNMASKED else 0

    def attend(q: Array, k: Array, v: Array) -> Array:
        shift = k.shape[-2] - q.shape[-2] if custom_mask_type == _LOWER_RIGHT else 0
        return _in_band(q, k, v, shift=shift, before=before, after=after, bias=bias, scale=scale)

    return _by_sequence(attend, (q, k, v), cu_seqlens_q, cu_seqlens_k, seqlen_k)


@lowers(
    "_cudnn_attention_forward",
    outputs=1,
    concrete="cum_seq_q cum_seq_k",
    when=_dense_if_biased("attn_bias", "cum_seq_q"),
)
def _cudnn_forward(
    q: Array,
    k: Array,
    v: Array,
    attn_bias: Array | None,
    cum_seq_q: Any,
    cum_seq_k: Any,
    max_q: int,
    max_k: int,
    compute_log_sumexp: bool,
    is_causal: bool = False,
    scale: float | None = None,
) -> Array:
    """Dense tensors have heads before tokens, and packed ones have tokens first."""

    def attend(q: Array, k: Array, v: Array) -> Array:
        return _upper_left(q, k, v, attn_bias, is_causal=is_causal, scale=scale)

    if cum_seq_q is None:
        return attend(q, k, v)
    return _by_sequence(attend, (q, k, v), cum_seq_q, cum_seq_k)
