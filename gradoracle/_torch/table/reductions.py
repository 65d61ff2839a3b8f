"""Reductions, scans and order statistics."""

import inspect
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradoracle._catalogue import lookup
from gradoracle._torch.table import Function, along_dim, lower_all, lowers


def _axes(x: Array, dim: Any) -> Any:
    """PyTorch reduces every axis if none is named."""
    return None if dim in (None, ()) or not x.ndim else dim


def _over(function: Function) -> Function:
    return lambda x, dim=None, keepdim=False: function(x, axis=_axes(x, dim), keepdims=keepdim)


def _moment(name: str, with_mean: bool = False) -> Function:
    def lowering(x: Array, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
        options = {"axis": _axes(x, dim), "keepdims": keepdim}
        y = lookup(name)(x, correction=1 if correction is None else correction, **options)
        return (y, jnp.mean(x, **options)) if with_mean else y

    return lowering


def _norm(x: Array, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Array:
    if ord == 0 or not x.size:
        return jnp.sum(x != 0, _axes(x, dim))
    return lookup("norm")(x, ord=ord, axis=_axes(x, dim), keepdims=keepdim)


def _extreme(value: Function, index: Function) -> Function:
    return along_dim(lambda x, dim, keepdim=False: (value(x, dim, keepdims=keepdim), index(x, dim)))


def _breaking_ties(function: Function) -> Function:
    """Make a ranking take tied elements in a given order, and not from the first to the last."""

    def lowering(x: Array, *args: Any, order: Any, **kwargs: Any) -> Any:
        if order is None:
            return function(x, *args, **kwargs)
        dim, places = order
        values, indices = function(jnp.take_along_axis(x, places, dim), *args, **kwargs)
        return values, jnp.take_along_axis(places, indices, dim)

    own = inspect.signature(function).parameters.values()
    extra = inspect.Parameter("order", inspect.Parameter.KEYWORD_ONLY)
    lowering.__signature__ = inspect.Signature([*own, extra])  # type: ignore[attr-defined]
    return lowering


def _sort(x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return jnp.sort(x, dim, descending=descending), jnp.argsort(x, dim, descending=descending)


def _top_k(x: Array, k: int, dim: int = -1, largest: bool = True) -> Any:
    values, indices = lax.top_k(x if largest else -x, k, axis=dim % x.ndim)
    return values if largest else -values, indices


def _kth(x: Array, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return [lax.index_in_dim(y, k - 1, dim % x.ndim) for y in _sort(x, dim)]


def _median(x: Array, dim: Any = None, keepdim: bool = False, *, skip_nan: bool = False) -> Any:
    """The lower of the middle two. Sorting puts NaN last."""
    x, dim = (x.ravel(), 0) if dim is None else (x, dim)
    count = jnp.sum(~jnp.isnan(x), dim, keepdims=True)
    middle = jnp.maximum(count - 1, 0) // 2
    rank = middle if skip_nan else jnp.where(count < x.shape[dim], count, middle)
    return [jnp.take_along_axis(y, rank, dim) for y in _sort(x, dim)]


lower_all(
    {
        **{name: _over(lookup(name)) for name in ("sum", "mean", "prod", "amax", "amin")},
        **{name: _over(getattr(jnp, name)) for name in ("nansum", "argmax", "argmin")},
        **{name: _moment(name) for name in ("var", "std")},
        **{f"{name}_mean": _moment(name, with_mean=True) for name in ("var", "std")},
        "logsumexp": _over(lookup("logsumexp")),
        "any": lambda x, dim=None, keepdim=False: jnp.any(x, dim if x.ndim else None),
        "all": lambda x, dim=None, keepdim=False: jnp.all(x, dim if x.ndim else None),
        "aminmax": _over(lambda x, **options: (jnp.min(x, **options), jnp.max(x, **options))),
        "linalg_vector_norm": _norm,
        "norm": lambda x, p=2, dim=None, keepdim=False: _norm(x, p, dim, keepdim),
        "max": lambda x: jnp.max(x),
        "min": lambda x: jnp.min(x),
        "trace": lookup("trace"),
    }
)
lower_all({"max": _extreme(jnp.max, jnp.argmax), "min": _extreme(jnp.min, jnp.argmin)})
_ALONG_DIM: dict[str, Function] = {
    "cumsum": lambda x, dim: jnp.cumsum(x, dim, int if x.dtype.kind in "biu" else None),
    "cumprod": lambda x, dim: lookup("cumprod")(x, axis=dim),
    "logcumsumexp _logcumsumexp": lambda x, dim: lookup("logcumsumexp")(x, axis=dim),
    "sort": _breaking_ties(_sort),
    "topk": _breaking_ties(_top_k),
    "kthvalue": _breaking_ties(_kth),
    "median": _breaking_ties(_median),
    "nanmedian": _breaking_ties(lambda x, dim=None, keepdim=False: _median(x, dim, skip_nan=True)),
}
lower_all({names: along_dim(function) for names, function in _ALONG_DIM.items()})
lowers("cummax", outputs=1)(along_dim(lambda x, dim: lookup("cummax")(x, axis=dim)))
lowers("cummin", outputs=1)(along_dim(lambda x, dim: lookup("cummin")(x, axis=dim)))


@lowers("topk")
@along_dim
def _unsorted_top_k(
    x: Array,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = False,
    *,
    recorded: Any,
    order: Any,
) -> Any:
    """With `sorted=False` any order is right, so this takes the one that PyTorch chose."""
    values = np.atleast_1d(-recorded[0] if largest else recorded[0])
    ranks = np.argsort(np.argsort(values, dim, kind="stable"), dim)
    found = _breaking_ties(_top_k)(x, k, dim, largest, order=order)
    return [jnp.take_along_axis(y, ranks, dim) for y in found]


@lowers("mode", outputs=1)
@along_dim
def _mode(x: Array, dim: int = -1, keepdim: bool = False, *, recorded: Any) -> Array:
    shape = [1 if k == dim % x.ndim else n for k, n in enumerate(x.shape)]
    return jnp.take_along_axis(x, recorded[1].reshape(shape), dim)
