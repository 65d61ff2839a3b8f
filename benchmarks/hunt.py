"""Hunt for wrong gradients in PyTorch's layers, across memory layouts and under torch.compile.

Each layer meets two independent checks: `gradoracle.gradcheck`, and float64 finite differences
with inputs and cotangents in several layouts. A line is printed if either objects. If both do, the
fault is confirmed. If only one does, the line shows a miss or a false alarm of the other.

Run: python -m benchmarks.hunt [--backend inductor] [LAYER...]
"""

import argparse
import inspect
from collections import Counter
from functools import partial
from itertools import product

import torch

import gradoracle
from benchmarks.hunt_layers import LAYERS, shapes_of

IMAGES = [(2, 4, 5, 6), (1, 4, 5, 6), (2, 4, 1, 6), (1, 4, 6, 1)]
"""An axis of length 1 may have any stride, which misleads code that guesses the layout."""
STEP = 1e-6
LIMIT = 1e-3
"""Of a gradient's largest element. This is far above float32 rounding in layers so small."""


def stored_as(order, x):
    """A copy of `x` whose axes lie in memory in this order, outermost first."""
    return torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)


def moved(source, target, x):
    order = list(range(x.ndim))
    if x.ndim > 1:
        order.insert(target % x.ndim, order.pop(source))
    return stored_as(order, x)


LAYOUTS = {
    "contiguous": partial(moved, 0, 0),
    "channels-last": partial(moved, 1, -1),
    "batch-last": partial(moved, 0, -1),
    "transposed": partial(moved, -2, -1),
    "reversed": lambda x: stored_as(list(reversed(range(x.ndim))), x),
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
}


def finite_differences(layer, inputs, cotangent):
    """The gradients of the eager layer in float64, with no backward pass."""
    inputs = [x.double() for x in inputs]
    gradients = [torch.zeros_like(x) for x in inputs]
    for x, gradient in zip(inputs, gradients):
        for index in product(*map(range, x.shape)):
            middle, losses = x[index].item(), []
            for value in (middle + STEP, middle - STEP):
                x[index] = value
                losses.append((layer(*inputs) * cotangent).sum())
            x[index] = middle
            gradient[index] = (losses[0] - losses[1]) / (2 * STEP)
    return gradients


def wrong_layouts(candidate, layer, inputs, layouts):
    """Yield those of `layouts` in which a gradient departs from finite differences."""
    cotangent = torch.randn_like(layer(*inputs))
    expected = finite_differences(layer, inputs, cotangent)
    for of_x, of_others, of_cotangent in layouts:
        copies = [LAYOUTS[of_x](inputs[0]), *map(LAYOUTS[of_others], inputs[1:])]
        leaves = [x.requires_grad_() for x in copies]
        output, seed = candidate(*leaves), LAYOUTS[of_cotangent](cotangent)
        gradients = torch.autograd.grad(output, leaves, seed, materialize_grads=True)
        if not all(map(agrees, gradients, expected)):
            yield f"{of_x} x, {of_others} other inputs, {of_cotangent} cotangent"


def agrees(got, right):
    return (got - right).abs().max() <= LIMIT * right.abs().max() + STEP


def examine(name, image, backend=None):
    """Return gradoracle's report, and the layouts that finite differences object to."""
    torch.manual_seed(0)
    layer = LAYERS[name]
    inputs = [torch.randn(shapes_of(image)[p]) for p in inspect.signature(layer).parameters]
    leaves = [x.clone().requires_grad_() for x in inputs]
    if backend is None:
        report = gradoracle.gradcheck(layer, leaves, raise_exception=False)
        layouts = product(LAYOUTS, ["contiguous", "channels-last", "strided"], LAYOUTS)
        return report, list(wrong_layouts(layer, layer, inputs, layouts))
    torch.compiler.reset()
    compiled = torch.compile(layer, backend=backend, dynamic=False, fullgraph=True)

    def candidate(*inputs):
        # Any other layout, or an input that needs no gradient, would be compiled anew.
        return compiled(*(LAYOUTS["contiguous"](x).requires_grad_() for x in inputs))

    report = gradoracle.gradcheck(candidate, leaves, reference=layer, raise_exception=False)
    layouts = product(["contiguous"], ["contiguous"], LAYOUTS)
    return report, list(wrong_layouts(candidate, layer, inputs, layouts))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layers", nargs="*", default=list(LAYERS), metavar="LAYER")
    parser.add_argument("--backend", help="compile each layer with this backend, at one shape")
    options = parser.parse_args()
    if unknown := set(options.layers) - set(LAYERS):
        parser.error(f"no such layer: {', '.join(sorted(unknown))}")
    counts = Counter()
    for name, image in product(options.layers, IMAGES[:1] if options.backend else IMAGES):
        try:
            report, layouts = examine(name, image, options.backend)
        except Exception as error:
            counts["error"] += 1
            print(f"{name} {image}: {error!r}", flush=True)
            continue
        differences = "wrong" if layouts else "pass"
        counts[f"gradoracle {report.verdict}, finite differences {differences}"] += 1
        if layouts or not report.ok:
            print(f"{name} {image}\n{report}")
            print(f"finite differences object to {len(layouts)} layouts", *layouts[:2], sep="; ")
            print(flush=True)
    for outcome, count in counts.most_common():
        print(f"{count:4} {outcome}")


if __name__ == "__main__":
    main()
