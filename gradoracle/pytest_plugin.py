"""gradoracle's options for pytest. Every pytest run loads this file, so it imports little."""

import argparse
from contextlib import ExitStack
from functools import partial

import pytest


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number from 0, not {text!r}")
    return int(text)


def _dtypes(text: str) -> list[str]:
    names = list(dict.fromkeys(text.replace(",", " ").split()))
    if not names or not set(names) <= {"float32", "float16", "bfloat16"}:
        raise argparse.ArgumentTypeError(f"must list float32, float16 or bfloat16, not {text!r}")
    return names


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradoracle")
    group.addoption(
        "--gradoracle",
        action="store_true",
        help="check the calls of torch.autograd.gradcheck, gradgradcheck and "
        "jax.test_util.check_grads with gradoracle",
    )
    group.addoption(
        "--gradoracle-dtypes",
        type=_dtypes,
        default=[],
        metavar="A,B",
        help="as --gradoracle, and repeat each float64 call in these dtypes",
    )
    group.addoption(
        "--gradoracle-seed",
        type=_seed,
        metavar="N",
        help="seed of the inputs and cotangents that gradoracle draws "
        "(default: GRADORACLE_SEED, else 0)",
    )


def pytest_configure(config: pytest.Config) -> None:
    # The seed goes through the environment, where `compare` and subprocesses read it.
    if (seed := config.getoption("gradoracle_seed")) is not None:
        environment = pytest.MonkeyPatch()
        environment.setenv("GRADORACLE_SEED", str(seed))
        config.add_cleanup(environment.undo)
    if (dtypes := config.getoption("gradoracle_dtypes")) or config.getoption("gradoracle"):
        from gradoracle._suites import calls, redirect, summary

        config.pluginmanager.register(outcomes := summary.OutcomeCollector())
        answer = partial(calls.answer, dtypes=dtypes, record=outcomes.record)
        stack = ExitStack()
        stack.enter_context(redirect.redirected(answer))
        config.add_cleanup(stack.close)


def pytest_report_header(config: pytest.Config) -> str | None:
    seed = config.getoption("gradoracle_seed")
    return None if seed is None else f"gradoracle seed: {seed}"
