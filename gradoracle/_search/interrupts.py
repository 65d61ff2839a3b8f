"""Make sure that Ctrl-C stops a search.

Python drops an exception that is raised in a garbage collector's callback, and Hypothesis and JAX
both install one. A signal that arrives during a collection is handled in exactly that callback.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def remembering_interrupts() -> Iterator[Callable[[], None]]:
    """Give a function that raises again what Ctrl-C has raised. It is also called at the end."""
    handler, raised = signal.getsignal(signal.SIGINT), list[BaseException]()

    def stop_if_interrupted() -> None:
        if raised:
            raise raised[0]

    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield stop_if_interrupted
        return

    def remember(*arguments: Any) -> None:
        try:
            handler(*arguments)
        except BaseException as error:
            raised.append(error)
            raise

    signal.signal(signal.SIGINT, remember)
    try:
        yield stop_if_interrupted
    finally:
        signal.signal(signal.SIGINT, handler)
        stop_if_interrupted()
