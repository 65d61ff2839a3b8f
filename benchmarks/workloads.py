"""Time a check of language-model kernels at real sizes, beside the check that people write.

    python -m benchmarks.workloads [WORKLOAD ...] [--device cuda]

The usual check runs the kernel forward and backward, then plain PyTorch in float64, and then
`torch.allclose` on the value and every gradient. gradoracle runs with default arguments.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import gradoracle
from benchmarks.timing import Line, fresh, mebibytes, once, print_heading, side_by_side
from gradoracle._bench import memory


class Workload(NamedTuple):
    title: str
    op: str
    kernel: Callable[..., Any]
    plain: Callable[..., Any]
    inputs: Callable[[int], list[torch.Tensor]]
    """From a multiple of the batch."""
    params: dict[str, Any] | None = None


def plain_attention(q: Any, k: Any, v: Any) -> Any:
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(future, -torch.inf).softmax(-1) @ v


def plain_rms_norm(x: Any, weight: Any) -> Any:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


WORKLOADS = {
    "attention": Workload(
        "causal attention, 1×8×1024×64, bfloat16",
        "attention",
        lambda q, k, v, **_: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        plain_attention,
        lambda n: list(torch.randn(3, n, 8, 1024, 64).bfloat16()),
        {"is_causal": True},
    ),
    "cross_entropy": Workload(
        "cross entropy, 256×32000, bfloat16",
        "cross_entropy",
        F.cross_entropy,
        F.cross_entropy,
        lambda n: [torch.randn(256 * n, 32000).bfloat16(), torch.randint(32000, (256 * n,))],
    ),
    "rms_norm": Workload(
        "RMS norm, 2048×4096, bfloat16",
        "rms_norm",
        lambda x, weight, **_: F.rms_norm(x, weight.shape, weight, 1e-6),
        plain_rms_norm,
        lambda n: [torch.randn(2048 * n, 4096).bfloat16(), torch.randn(4096).bfloat16()],
        {"eps": 1e-6},
    ),
    "matmul": Workload(
        "matrix product, 1024², float32",
        "matmul",
        torch.matmul,
        torch.matmul,
        lambda n: [torch.randn(1024 * n, 1024), torch.randn(1024, 1024)],
    ),
}


def usual_check(workload: Workload, inputs: list[torch.Tensor]) -> bool:
    def results(function: Callable[..., Any], dtype: torch.dtype, cotangent: Any) -> list[Any]:
        given = [
            x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x for x in inputs
        ]
        y = function(*given)
        cotangent = torch.randn_like(y) if cotangent is None else cotangent.to(dtype)
        return [
            cotangent,
            y,
            *torch.autograd.grad(y, [x for x in given if x.requires_grad], cotangent),
        ]

    cotangent, *got = results(workload.kernel, inputs[0].dtype, None)
    _, *exact = results(workload.plain, torch.float64, cotangent)
    close = [torch.allclose(a.double(), b, 1e-2, 1e-2) for a, b in zip(got, exact)]
    return all(close)


def checks(name: str, device: str, batch: int = 1) -> list[Callable[[], Any]]:
    """gradoracle's check and the usual one, on the same inputs."""
    torch.manual_seed(0)
    workload = WORKLOADS[name]
    inputs = [x.to(device) for x in workload.inputs(batch)]
    options = {"candidate": workload.kernel, "params": workload.params}
    ours = partial(gradoracle.assert_gradients, workload.op, inputs, **options)
    return [ours, partial(usual_check, workload, inputs)]


def probe_first(name: str, device: str, side: int) -> list[float]:
    """The time and the added memory of a first call. Imports are no part of either."""
    call = checks(name, device)[side]
    gradoracle.assert_gradients("sin", [torch.ones(2, device=device)])
    before = memory.restart_peak()
    return [once(call), memory.peak() - before]


def probe_repeated(name: str, device: str) -> list[float]:
    return side_by_side(*checks(name, device), repeats=5)


def probe_scaling(name: str, device: str, side: int) -> list[float]:
    return side_by_side(checks(name, device, 10)[side], checks(name, device)[side], repeats=2)


def lines(name: str, device: str) -> Iterator[Line]:
    title = WORKLOADS[name].title
    ours, usual = fresh(probe_repeated, name, device)
    (first, added), (_, usual_added) = (fresh(probe_first, name, device, side) for side in (0, 1))
    yield Line(f"Repeated check, {title}", ours, "the usual check", usual, 4)
    yield Line("… first check", first, "the usual check", usual, 15)
    yield Line("… added memory", added, "the usual check", usual_added, 1.5, unit=mebibytes)
    tenfold, single = fresh(probe_scaling, name, device, 0)
    yield Line("… ten times the batch", tenfold, "one batch", single, 12)
    tenfold, single = fresh(probe_scaling, name, device, 1)
    yield Line("… the same for the usual check", tenfold, "one batch", single, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "names", nargs="*", metavar="WORKLOAD", help=f"some of: {', '.join(WORKLOADS)}"
    )
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    print_heading()
    for name in options.names or WORKLOADS:
        for line in lines(name, options.device):
            print(line, flush=True)


if __name__ == "__main__":
    main()
