"""Find the line of the user's code that is running, or that raised, for messages."""

import os
import sys
import traceback
from collections.abc import Iterable
from typing import Any

import torch

_NOT_THE_USERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    traceback.__file__.removesuffix("traceback.py") + "contextlib",
    "<eval_with_key>",  # The generated code of an exported program.
)


def _first(frames: Iterable[tuple[Any, int]]) -> str:
    own = (each for each in frames if not each[0].f_code.co_filename.startswith(_NOT_THE_USERS))
    return next((f" at {frame.f_code.co_filename}:{line}" for frame, line in own), "")


def where() -> str:
    """The innermost line that is the user's own, as the end of a sentence."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return _first([(frame, frame.f_lineno)] if frame else [])


def where_raised(error: BaseException) -> str:
    """The same for an exception."""
    return _first(reversed(list(traceback.walk_tb(error.__traceback__)))) or where()
