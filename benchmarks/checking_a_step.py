"""The cost of `check_step` on distilgpt2, against the same step in float64. It needs transformers.

Run: python -m benchmarks.checking_a_step [DTYPE...]
"""

import os
import sys
from typing import Any

import torch

import gradoracle
from benchmarks.timing import Line, fresh, mebibytes, once, print_heading, side_by_side
from benchmarks.watching import TOKENS, distilgpt2
from gradoracle._bench.memory import peak


def _stepped(dtype: str) -> tuple[Any, Any]:
    model, tokens = distilgpt2(dtype)

    def loss(plain: torch.nn.Module) -> torch.Tensor:
        return plain(tokens, labels=tokens).loss

    loss(model).backward()
    return model, loss


def in_float64() -> list[float]:
    """The seconds and the peak memory of the step in float64."""
    model, loss = _stepped("float64")
    return [*side_by_side(lambda: loss(model).backward(), repeats=3), peak()]


def checked(dtype: str) -> list[Any]:
    """The seconds of the first check and of the second, the peak memory, and the verdict."""
    model, loss = _stepped(dtype)
    reports = []

    def check() -> None:
        reports.append(gradoracle.check_step(model, loss, raise_exception=False))

    return [once(check), once(check), peak(), reports[0].verdict]


def main() -> None:
    from huggingface_hub.constants import HF_HOME

    os.environ["HF_HOME"] = HF_HOME  # The downloaded model would otherwise move with the cache.
    print_heading()
    (seconds, memory), wide = fresh(in_float64), "the step in float64"
    for dtype in sys.argv[1:] or ("float32", "bfloat16"):
        first, second, used, verdict = fresh(checked, dtype)
        work = f"distilgpt2, {TOKENS} tokens, {dtype} ({verdict})"
        print(Line(f"First check_step, {work}", first, wide, seconds, None))
        print(Line(f"Repeated check_step, {work}", second, wide, seconds, 3))
        print(Line(f"Peak memory, {work}", used, wide, memory, None, unit=mebibytes))


if __name__ == "__main__":
    main()
