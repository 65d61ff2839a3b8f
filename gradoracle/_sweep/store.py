"""A disk cache of the oracle's answers, so that a second sweep only has to run the framework.

Each entry is a fixture file, named by a hash of everything that the answers depend on. Nothing
that a framework returned is kept.
"""

import contextlib
import hashlib
import platform
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gradoracle
from gradoracle._api.call import Call, prepare
from gradoracle._core import folders
from gradoracle._core.answers import Answers, Oracle, Question, next_lower
from gradoracle._core.case import Case
from gradoracle._core.files import write_atomically
from gradoracle._core.op import Op
from gradoracle._core.samples import Drawn
from gradoracle._oracle import answer
from gradoracle._oracle.devices import choose_device
from gradoracle._sweep.tasks import Settings
from gradoracle.adapters.base import Adapter
from gradoracle.fixtures._container import Contents, pack, unpack
from gradoracle.fixtures._decode import decode
from gradoracle.fixtures._encode import LOWER, encode


class Store:
    """The cache in one folder. Without a folder, or if it cannot be used, answers are computed."""

    def __init__(self, folder: Path | None) -> None:
        self.folder, self._written = folder, 0

    def ask(
        self, op: Op, drawn: Drawn, seed: int, settings: Settings, adapter: Adapter
    ) -> tuple[Case, Oracle]:
        """The case that `compare` would make of a sample, and the source of its answers."""
        options = {**settings.options, "seed": seed, "params": drawn.params}
        device = choose_device(settings.device, shared=adapter.device)

        @cache
        def call() -> Call:
            return prepare(op, drawn.inputs, adapter=adapter, **options)

        def live() -> Oracle:
            return answer.oracle(call().definition, call().case, device)

        if not self.folder:
            return call().case, live()
        path = self.folder / _key(drawn, op.name, options, adapter.conjugate, device)
        if contents := _read(path):
            case, _, answers, *_ = decode(contents)
            case = replace(case, params=drawn.params, defaults=op._defaults)
            asked = set(contents.metadata["asked"])
        else:
            case, answers, asked = call().case, {}, set()
        prefixes = {next_lower(case, case.claimed): LOWER, case.claimed: ""}

        def ask(question: Question) -> Iterable[Answers] | None:
            """Few candidates need the next lower precision, so its answers are added late."""
            if (prefix := prefixes.get(question.precision)) is None:
                declared = replace(settings, precision=question.precision.name)
                other, oracle = self.ask(op, drawn, seed, declared, adapter)
                return oracle.ask(Question(other.claimed))
            if prefix not in asked:
                asked.add(prefix)
                if found := live().whole(question.precision):
                    answers[prefix] = found
                self._write(path, encode(case, True, answers), asked)
            return [answers[prefix]] if prefix in answers else None

        ask(Question(case.claimed))
        return case, Oracle(Oracle.stored(case, answers[""], None).shapes, ask)

    def _write(self, path: Path, contents: Contents, asked: set[str]) -> None:
        # With its own name inside, a file cannot be mistaken for another entry.
        contents.metadata.update(key=path.name, asked=sorted(asked))
        with contextlib.suppress(OSError):
            write_atomically(path, data := pack(contents), sync=False)
            self._written += len(data)
            if self._written > folders.LIMIT / 8:
                self._written = 0
                folders.trim(path.parent, folders.LIMIT)


def _read(path: Path) -> Contents | None:
    """An entry, or None if it is missing or damaged."""
    try:
        contents = unpack(path.read_bytes())
        with contextlib.suppress(OSError):
            path.touch()  # The entries in use are then the last to be trimmed.
        return contents if contents.metadata.get("key") == path.name else None
    except (OSError, ValueError):
        return None


@cache
def _fingerprint() -> bytes:
    """A hash of the code behind the answers: gradoracle's source, and its libraries' versions."""
    packages = [version(name) for name in ("jax", "jaxlib", "ml_dtypes", "numpy", "scipy")]
    machine = [platform.python_version(), platform.system(), platform.machine()]
    digest = hashlib.sha256(repr([gradoracle.__version__, *packages, *machine]).encode())
    for source in sorted(Path(gradoracle.__file__).parent.rglob("*.py")):
        if source.stem.isidentifier():  # This skips an editor's lock files.
            digest.update(source.read_bytes())
    return digest.digest()


def _key(drawn: Drawn, *rest: Any) -> str:
    layouts = [(str(x.dtype), x.shape, x.strides) for x in drawn.inputs]
    digest = hashlib.sha256(_fingerprint() + repr([layouts, *rest]).encode())
    for x in drawn.inputs:
        digest.update(x.tobytes())
    return digest.hexdigest()
