"""The cost of watching one training step of distilgpt2. It needs transformers.

Run: python -m benchmarks.watching [DTYPE...]
"""

import os
import sys
from pathlib import Path

import torch

import gradoracle
from benchmarks.timing import Line, fresh, mebibytes, once, print_heading, side_by_side
from gradoracle._bench.memory import peak

NAME, TOKENS = "distilbert/distilgpt2", 128


def distilgpt2(dtype: str) -> tuple[torch.nn.Module, torch.Tensor]:
    """The model, and the tokens of some real text."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=getattr(torch, dtype))
    text = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split()[:TOKENS])
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids
    return model, tokens[:, :TOKENS]


def measure(dtype: str) -> list[float]:
    """The seconds and the peak memory of a plain step, and then of the first watched one."""
    model, tokens = distilgpt2(dtype)

    def step() -> None:
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()

    def watched() -> None:
        with gradoracle.watch(model) as run:
            step()
        assert run.reports and not run.unchecked, run

    return [*side_by_side(step, repeats=3), peak(), once(watched), peak()]


def main() -> None:
    from huggingface_hub.constants import HF_HOME

    os.environ["HF_HOME"] = HF_HOME  # The downloaded model would otherwise move with the cache.
    print_heading()
    for dtype in sys.argv[1:] or ("float32", "bfloat16"):
        seconds, memory, watched_seconds, watched_memory = fresh(measure, dtype)
        work, plain = f"distilgpt2, {TOKENS} tokens, {dtype}", "a plain step"
        print(Line(f"First watch, {work}", watched_seconds, plain, seconds, 20))
        print(Line(f"Peak memory, {work}", watched_memory, plain, memory, 3, unit=mebibytes))


if __name__ == "__main__":
    main()
