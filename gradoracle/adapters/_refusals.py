"""Tell a framework's "not supported" from a bug in the kernel that it runs, and name the bug."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ._jobs import Job

FORWARD, DERIVATIVE = "forward", "derivative"
"""The stages in which a kernel may raise. Only in the first can it refuse its arguments."""

_ABOUT_A_DTYPE = re.compile(
    r"not implemented for '|[Uu]nsupported (dtype|data type)|does not accept dtype|Low precision"
    r"|for complex|support complex|float or double|Float or Double|cfloat or cdouble"
    r"|not supported for the input types|list of allowed values|Could not find device for node"
)
_NAMES_AN_INTEGER = re.compile(
    r"(for '|type:? |T=DT_|attr 'T' of )(torch\.)?(u?int|long|short|char|byte|bool)", re.IGNORECASE
)


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Record in any exception which stage raised it. The outermost stage counts."""
    try:
        yield
    except Exception as error:
        set_stage(error, name)
        raise


def set_stage(error: BaseException, name: str | None) -> None:
    vars(error)["gradoracle_stage"] = name


def stage_of(error: BaseException) -> str | None:
    """The stage that raised an exception, or None if it did not come from a kernel."""
    return vars(error).get("gradoracle_stage")


def refusal(job: Job, error: Exception, declines: str | None, lacks: str | None) -> str | None:
    """Return the framework's reason if an exception matches a pattern for "not supported"."""
    text = str(error)
    if lacks:
        # Pallas has no one message for a kernel that it cannot differentiate.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_name.startswith("_pallas_call_"):
                text += f"\npallas_call's {frame.f_code.co_name} cannot differentiate the kernel"
    for pattern in declines, lacks:
        if pattern and (found := re.search(pattern, text)):
            line = text[text.rfind("\n", 0, found.start()) + 1 :].strip().splitlines()[0]
            if not _is_the_kernels_own_dtype(job, line):
                # Without a logger's time of day, so that the same call gives the same report.
                return re.sub(r"\[\d\d:\d\d:\d\d\] ", "", line)
    return None


def _is_the_kernels_own_dtype(job: Job, line: str) -> bool:
    """Whether a user's kernel is refused a dtype that it chose itself, and was not given."""
    if isinstance(job.function, str) or not _ABOUT_A_DTYPE.search(line):
        return False
    usual = all(x.dtype in ("float32", "float64") for x in job.inputs if x.floating)
    unusual = re.search(r"half|float16|complex|low precision", line, re.IGNORECASE)
    return bool(_NAMES_AN_INTEGER.search(line) or (usual and unusual))


def describe_type(value: object) -> str:
    """Name what a kernel returned, as in "None" or "a list of float"."""

    def name(kind: type) -> str:
        package = kind.__module__.partition(".")[0]
        return kind.__name__ if package == "builtins" else f"{package}.{kind.__name__}"

    if value is None:
        return "None"
    if isinstance(value, (list, tuple)) and value:
        return f"a {name(type(value))} of {name(type(value[0]))}"
    return f"a value of type {name(type(value))}"


def wrong_result(framework: str, result: object) -> str:
    """The message for a candidate whose result is not an array of its framework."""
    message = f"the candidate returned {describe_type(result)}, not an array of {framework}"
    if hasattr(result, "dtype"):
        return f"{message}; no gradient can flow through it, so check framework= and the kernel"
    if hasattr(result, "save_for_backward"):
        return f"{message}; for a torch.autograd.Function, pass its .apply"
    return f"{message}; is a return statement missing?" if result is None else message
