"""Measure gradoracle's speed beside what it replaces, and print the table in Markdown.

    python -m benchmarks.speed [ROW ...] [--calls N]

Every measurement runs in a fresh process, with an empty cache on disk, default arguments and
float64 inputs. Warm times are medians. It needs PyTorch, and some minutes: nested jax.grad compiles
slowly at order 10.
"""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import gradoracle
from benchmarks.timing import Line, empty_cache, fresh, mebibytes, once, print_heading, side_by_side
from gradoracle._bench import memory

CLI = [sys.executable, "-m", "gradoracle"]
ALONE = "… of which PyTorch's runs"


def points(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-0.9, 0.9, shape)


def tensor(*shape: int) -> Any:
    import torch

    return torch.from_numpy(points(*shape)).requires_grad_()


def framework_alone(x: Any) -> Callable[[], None]:
    """PyTorch's part of a compare at order 2: the same runs, with no oracle and no judge."""
    adapter, jobs = gradoracle.adapter("torch"), []
    for name in "evaluate", "train":
        run = getattr(adapter, name)
        setattr(adapter, name, lambda *job, run=run: jobs.append(partial(run, *job)) or run(*job))
    gradoracle.assert_gradients("arcsin", [x], order=2, framework=adapter)

    def replay() -> None:
        for job in jobs:
            job()

    return replay


# Probes. Each runs in a fresh process. `assert_gradients` is `compare`, raising unless it passes.


def probe_small() -> list[float]:
    import torch

    x = tensor(4096)
    ours = partial(gradoracle.assert_gradients, "arcsin", [x])
    full = partial(torch.autograd.gradcheck, torch.asin, [x])
    # In rounds, since the machine's speed may drift during one full gradcheck.
    rounds = [
        [*side_by_side(ours, partial(full, fast_mode=True), repeats=100), once(full)]
        for _ in range(5)
    ]
    return [statistics.median(times) for times in zip(*rounds)]


def probe_large() -> list[float]:
    import torch

    def both() -> None:
        torch.autograd.gradcheck(torch.asin, [x], fast_mode=True)
        torch.autograd.gradgradcheck(torch.asin, [x], fast_mode=True)

    x = tensor(10**6)
    ours = partial(gradoracle.assert_gradients, "arcsin", [x], order=2)
    return side_by_side(ours, both, framework_alone(x), repeats=15)


def probe_shapes() -> list[float]:
    import jax

    jax.devices()  # Starting JAX would flatter the ratio.
    first, *others = (tensor(3 + k, 17 + k) for k in range(51))
    return [
        once(lambda: gradoracle.assert_gradients("arcsin", [first])),
        once(lambda: [gradoracle.assert_gradients("arcsin", [x]) for x in others]),
    ]


def probe_layer_norm_compare() -> float:
    inputs = [tensor(32, 256), tensor(256), tensor(256)]
    gradoracle.assert_gradients("sin", [tensor(2)])  # Imports are not compilation.
    return once(lambda: gradoracle.assert_gradients("layer_norm", inputs, order=2))


def probe_layer_norm_jit() -> float:
    import jax

    from gradoracle._catalogue import lookup

    def first(inputs: Any, head: Any) -> Any:
        value, pull = jax.vjp(lookup("layer_norm"), *inputs)
        return pull(head), value

    def second(inputs: Any, head: Any, later: Any) -> Any:
        gradients, pull, value = jax.vjp(first, inputs, head, has_aux=True)
        return value, gradients, pull(later)

    inputs = (points(32, 256), points(256), points(256))
    lookup("layer_norm")
    with jax.enable_x64(True):
        jax.jit(jax.grad(jax.numpy.sin))(1.0)
        return once(lambda: jax.jit(second).lower(inputs, inputs[0], inputs).compile())


def probe_taylor(op: str, order: int) -> list[float]:
    """Cold times of ours and of JAX's, and then warm ones."""
    import jax

    x, nested, found = points(10**5), getattr(jax.numpy, op), {}
    for _ in range(order):
        nested = jax.grad(nested)
    nested = jax.jit(jax.vmap(nested))

    def ours() -> None:
        found["ours"] = gradoracle.reference(op, [x], order=order).grad(order)

    def theirs() -> None:
        with jax.enable_x64(True):
            found["theirs"] = np.asarray(nested(x))

    gradoracle.reference("sin", [0.5])
    jax.jit(jax.grad(jax.numpy.sin))(1.0)
    cold = [once(ours), once(theirs)]
    floor = 1e-9 * np.median(abs(found["theirs"]))
    np.testing.assert_allclose(found["ours"], found["theirs"], rtol=1e-9, atol=floor)
    return [*cold, *side_by_side(ours, theirs, repeats=9)]


def probe_scaling(size: int, alone: bool) -> list[float]:
    """The time of a warm call, and the memory that it adds."""
    x = tensor(size)
    gradoracle.assert_gradients("arcsin", [tensor(100)], order=2)
    call = partial(gradoracle.assert_gradients, "arcsin", [x], order=2)
    call = framework_alone(x) if alone else call
    before = memory.restart_peak()
    return [*side_by_side(call, repeats=3), memory.peak() - before]


def probe_leaks(calls: int) -> list[int]:
    """The most resident memory in the tenth of the calls before half-way, and in the last tenth.

    By half-way every cache is full. Each shape is new, and shuffled so that the halves are alike.
    """
    import jax.numpy as jnp
    import torch

    resident = []
    for k in np.random.default_rng(0).permutation(calls).tolist():
        c = 1 + k / calls
        gradoracle.assert_gradients(
            lambda x, c=c: jnp.sin(c * x).sum(-1),
            [tensor(1 + k % 100, 1 + k // 100)],
            candidate=lambda x, c=c: torch.sin(c * x).sum(-1),
        )
        resident.append(memory.restart_peak())
    return [max(resident[end - 1 - calls // 10 : end]) for end in (calls // 2, calls)]


# Rows.


def small(options: argparse.Namespace) -> Iterator[Line]:
    ours, fast, full = fresh(probe_small)
    work = "Warm compare, arcsin, 4,096 elements, order 1"
    yield Line(work, ours, "gradcheck", full, 1000, faster=True)
    yield Line(work, ours, "fast gradcheck", fast, 1.5)


def large(options: argparse.Namespace) -> Iterator[Line]:
    ours, theirs, alone = fresh(probe_large)
    against = "fast gradcheck and gradgradcheck"
    yield Line("Warm compare, arcsin, 1e6 elements, order 2", ours, against, theirs, 1)
    yield Line(ALONE, alone, against, theirs, None)


def shapes(options: argparse.Namespace) -> Iterator[Line]:
    first, others = fresh(probe_shapes)
    yield Line("Compare, arcsin, 50 new shapes together", others, "its first call", first, 2)


def layer_norm(options: argparse.Namespace) -> Iterator[Line]:
    ours, theirs = fresh(probe_layer_norm_compare), fresh(probe_layer_norm_jit)
    work = "First compare, layer_norm, 32 × 256, order 2"
    yield Line(work, ours, "compiling with jax.jit", theirs, 2)


def taylor(options: argparse.Namespace) -> Iterator[Line]:
    for op in ("arcsin", "tanh"):
        times = fresh(probe_taylor, op, options.order)
        for state, ours, theirs in (("Cold", *times[:2]), ("Warm", *times[2:])):
            work = f"{state} reference, {op}, 1e5 elements, order {options.order}"
            yield Line(work, ours, "nested jax.grad under jit", theirs, 30, faster=True)


def scaling(options: argparse.Namespace) -> Iterator[Line]:
    (short, _), (long, extra), (short_alone, _), (long_alone, extra_alone) = (
        fresh(probe_scaling, size, alone) for alone in (False, True) for size in (10**6, 10**7)
    )
    work = "compare, arcsin, 1e7 elements, order 2"
    yield Line(f"Warm {work}", long, "1e6 elements", short, 11)
    yield Line(ALONE, long_alone, "1e6 elements", short_alone, None)
    # The value, two gradients for the input, and one for the cotangent.
    compared = "the 4 arrays compared", 4 * 8e7
    yield Line(f"Extra memory, {work}", extra, *compared, 3, unit=mebibytes)
    yield Line(ALONE, extra_alone, *compared, None, unit=mebibytes)


def sweep(options: argparse.Namespace) -> Iterator[Line]:
    def check() -> None:
        done = subprocess.run([*CLI, "check", "torch"], capture_output=True)
        if done.returncode not in (0, 1):  # 1 says that PyTorch has faults.
            raise RuntimeError(done.stderr.decode())

    with empty_cache():
        first, second = once(check), once(check)
    yield Line("`gradoracle check torch`, again", second, "the first run", first, 3, faster=True)


def startup(options: argparse.Namespace) -> Iterator[Line]:
    def runner(*command: str) -> Callable[[], Any]:
        return lambda: subprocess.run(command, capture_output=True, check=True)

    numpy, package, usage = side_by_side(
        runner(sys.executable, "-c", "import numpy"),
        runner(sys.executable, "-c", "import gradoracle"),
        runner(*CLI, "--help"),
        repeats=9,
    )
    yield Line("`import gradoracle`", package, "`import numpy`", numpy, 2)
    yield Line("`gradoracle --help`", usage, "`import numpy`", numpy, 2)


def leaks(options: argparse.Namespace) -> Iterator[Line]:
    half, end = fresh(probe_leaks, options.calls)
    work = f"Memory after {options.calls:,} calls with fresh lambdas and shapes"
    yield Line(work, end, f"after {options.calls // 2:,}", half, 1.05, unit=mebibytes)


ROWS = {
    row.__name__: row
    for row in (small, large, shapes, layer_norm, taylor, scaling, sweep, startup, leaks)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"some of: {', '.join(ROWS)}")
    parser.add_argument("--calls", type=int, default=10_000, help="calls in the row `leaks`")
    parser.add_argument("--order", type=int, default=10, help="the order in the row `taylor`")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"unknown row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if options.calls < 2:
        parser.error("--calls must be at least 2")
    print_heading()
    for name in options.rows or ROWS:
        for line in ROWS[name](options):
            print(line, flush=True)


if __name__ == "__main__":
    main()
