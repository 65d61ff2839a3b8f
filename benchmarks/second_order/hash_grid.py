"""Multi-resolution hash grid with trilinear interpolation."""

import itertools
import math

import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from benchmarks.second_order.toolkit import DTYPES, dot, family, segment_sum

LEVELS = (16, 32, 64)


def make_inputs(rng):
    x = (rng.integers(0, 64, (256, 3)) + rng.uniform(0.05, 0.95, (256, 3))) / 64
    return [x, rng.normal(0, 0.1, (len(LEVELS), 512, 2))]


def _hash(cell, size):
    return (cell[..., 0] ^ cell[..., 1] * 2654435761 ^ cell[..., 2] * 805459861) % size


def torch_reference(x, table):
    levels = []
    for features, res in zip(table, LEVELS, strict=True):
        cell = (x * res).floor().long()
        frac, total = x * res - cell, 0
        for corner in itertools.product((0, 1), repeat=3):
            w = math.prod(frac[:, k] if c else 1 - frac[:, k] for k, c in enumerate(corner))
            slot = _hash(cell + cell.new_tensor(corner), len(features))
            total = total + w[:, None] * features[slot]
        levels.append(total)
    return torch.stack(levels, 1)


def _grid_cells(x, table):
    """Table rows (point, level, corner), per-axis weights, their slopes, and the resolutions."""
    res = x.new_tensor(LEVELS)[:, None, None]
    corners = torch.tensor(list(itertools.product((0, 1), repeat=3)), device=x.device)
    scaled, size = x[:, None, None] * res, table.shape[1]
    offset = size * torch.arange(len(LEVELS), device=x.device)[:, None]
    rows, frac = _hash(scaled.floor().long() + corners, size) + offset, scaled - scaled.floor()
    return rows, torch.where(corners == 1, frac, 1 - frac), (2 * corners - 1).to(x.dtype), res


def _grid_scatter(weights, g, rows, table):
    values = (weights[..., None] * g[:, :, None]).flatten(0, 2)
    return segment_sum(values, rows.flatten(), len(table) * table.shape[1]).view(table.shape)


class Grid(Function):
    @staticmethod
    def forward(ctx, x, table, variant):
        ctx.save_for_backward(x, table)
        ctx.variant = variant
        rows, w, _, _ = _grid_cells(x, table)
        values = table.flatten(0, 1)[rows]
        for axis in range(3):
            values = torch.lerp(*values.chunk(2, 2), w[:, :, 7:, axis, None])
        return values.sum(2)

    @staticmethod
    def backward(ctx, g):
        return *GridGrad.apply(g, *ctx.saved_tensors, ctx.variant), None


class GridGrad(Function):
    @staticmethod
    def forward(ctx, g, x, table, variant):
        ctx.save_for_backward(g, x, table)
        ctx.variant = variant
        rows, w, sign, res = _grid_cells(x, table)
        slopes = sign * res * w.roll(1, -1) * w.roll(2, -1)
        dx = (dot(table.flatten(0, 1)[rows], g[:, :, None]) * slopes).sum((1, 2))
        return dx, _grid_scatter(w.prod(-1), g, rows, table)

    @staticmethod
    @once_differentiable
    def backward(ctx, vx, vt):
        g, x, table = ctx.saved_tensors
        rows, w, sign, res = _grid_cells(x, table)
        step = sign * (res - 1 if ctx.variant == "resolution_off_by_one" else res)
        others, dw = w.roll(1, -1) * w.roll(2, -1), step * vx[:, None, None]
        values, moved, tangent = table.flatten(0, 1)[rows], vt.flatten(0, 1)[rows], dot(dw, others)
        gg = (tangent * values + w.prod(-1, keepdim=True) * moved).sum(2)
        gx = dot(moved, g[:, :, None]) * others
        if ctx.variant != "no_mixed_partials":
            mixed = dw.roll(1, -1) * w.roll(2, -1) + w.roll(1, -1) * dw.roll(2, -1)
            gx = gx + dot(values, g[:, :, None]) * mixed
        return gg, (gx * step).sum((1, 2)), _grid_scatter(tangent[..., 0], g, rows, table), None


FAMILY = family("hash_grid", torch_reference, Grid, make_inputs)
CASES = [
    FAMILY.sound("fused", order=2),
    FAMILY.faulty("no_mixed_partials", DTYPES, order=2),
    FAMILY.faulty("resolution_off_by_one", DTYPES, order=2),
]
