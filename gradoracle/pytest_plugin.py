"""The pytest option `--gradoracle-seed`. Every pytest run loads this file, so it imports little."""

import argparse

import pytest


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number from 0, not {text!r}")
    return int(text)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gradoracle").addoption(
        "--gradoracle-seed",
        type=_seed,
        metavar="N",
        help="seed of the inputs and cotangents that gradoracle draws "
        "(default: GRADORACLE_SEED, else 0)",
    )


def pytest_configure(config: pytest.Config) -> None:
    """Pass the seed on through the environment, where `compare` and subprocesses read it."""
    if (seed := config.getoption("gradoracle_seed")) is not None:
        environment = pytest.MonkeyPatch()
        environment.setenv("GRADORACLE_SEED", str(seed))
        config.add_cleanup(environment.undo)


def pytest_report_header(config: pytest.Config) -> str | None:
    seed = config.getoption("gradoracle_seed")
    return None if seed is None else f"gradoracle seed: {seed}"
