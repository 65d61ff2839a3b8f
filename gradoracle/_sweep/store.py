"""The oracle's answers, kept on disk between sweeps. Nothing that a framework gave is kept."""

import contextlib
import hashlib
import io
import os
import platform
import uuid
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import gradoracle
from gradoracle._api.call import Call, prepare
from gradoracle._core.answers import Answers, Expected, Oracle, Target, Ties
from gradoracle._core.arrays import from_data, to_data
from gradoracle._core.case import Case, Part
from gradoracle._core.op import Op
from gradoracle._core.samples import Drawn
from gradoracle._oracle import answer
from gradoracle._oracle.devices import choose_device
from gradoracle._remote import wire
from gradoracle._sweep import folders
from gradoracle._sweep.plan import Settings
from gradoracle.adapters.base import Adapter

_GIVEN = ("inputs", "params", "defaults")
"""The fields of a case that the caller has at hand."""
_VECTORS = ("cotangents", "tangents")
_DIGEST_BYTES = 32


class _Entry(NamedTuple):
    case: Case
    answers: Answers
    relaxed: list[Answers | None]
    """Empty until a failure has called for them."""


class Store:
    """Answers for catalogue operators. Without a folder, or if it fails, they are computed."""

    def __init__(self, folder: Path | None) -> None:
        self.folder, self._written = folder, 0

    def ask(
        self, op: Op, drawn: Drawn, seed: int, settings: Settings, adapter: Adapter
    ) -> tuple[Case, Oracle]:
        """The case that `compare` would make, and its oracle."""
        options: dict[str, Any] = {"order": settings.order, "mode": settings.mode, "seed": seed}
        options |= {"params": drawn.params, "strict": settings.strict}
        device = choose_device(settings.device, [adapter.device])

        @cache
        def call() -> Call:
            return prepare(op, drawn.inputs, adapter=adapter, **options)

        def live() -> Oracle:
            return answer.oracle(call().definition, call().case, device)

        if not self.folder:
            return call().case, live()
        path = self.folder / _key(drawn, op.name, options, adapter.conjugate, device)
        given = dict(zip(_GIVEN, (tuple(drawn.inputs), drawn.params, op._defaults)))
        if not (entry := _read(path, given)):
            entry = _Entry(call().case, live().answers(), [])
            self._write(path, entry)
        return entry.case, Oracle.stored(entry.answers, self._relaxing(path, entry, live))

    def _relaxing(
        self, path: Path, entry: _Entry, live: Callable[[], Oracle]
    ) -> Callable[[], Answers | None]:
        def relaxed() -> Answers | None:
            if not entry.relaxed:
                entry.relaxed.append(live().relaxed())
                self._write(path, entry)
            return entry.relaxed[0]

        return relaxed

    def _write(self, path: Path, entry: _Entry) -> None:
        body = b"".join(wire.encode(_plain(entry)))
        draft = path.with_name(f".{uuid.uuid4().hex}.partial")
        with contextlib.suppress(OSError):
            try:
                draft.write_bytes(_digest(path, body) + body)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            self._written += len(body)
            if self._written > folders.LIMIT / 8:
                self._written = 0
                folders.trim(path.parent, folders.LIMIT)


@cache
def _fingerprint() -> bytes:
    """Of all that the answers depend on beside the case: this package's source, and the others."""
    packages = [version(name) for name in ("jax", "jaxlib", "ml_dtypes", "numpy", "scipy")]
    machine = [platform.python_version(), platform.system(), platform.machine()]
    digest = hashlib.sha256(repr([gradoracle.__version__, *packages, *machine]).encode())
    for source in sorted(Path(gradoracle.__file__).parent.rglob("*.py")):
        if source.stem.isidentifier():  # No editor's lock file.
            digest.update(source.read_bytes())
    return digest.digest()


def _key(drawn: Drawn, *rest: Any) -> str:
    layouts = [(str(x.dtype), x.shape, x.strides) for x in drawn.inputs]
    digest = hashlib.sha256(_fingerprint() + repr([layouts, *rest]).encode())
    for x in drawn.inputs:
        digest.update(x.tobytes())
    return digest.hexdigest()


def _digest(path: Path, body: bytes) -> bytes:
    """It takes in the name, so that no file can stand for another."""
    return hashlib.sha256(path.name.encode() + body).digest()


def _read(path: Path, given: dict[str, Any]) -> _Entry | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if data[:_DIGEST_BYTES] != _digest(path, body := data[_DIGEST_BYTES:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # What is in use is trimmed last.
    case, answers, relaxed = wire.read(io.BytesIO(body))
    for name in _VECTORS:
        case[name] = tuple(tuple(map(from_data, entry)) for entry in case[name])
    return _Entry(Case(**case, **given), _answers(answers), [r and _answers(r) for r in relaxed])


def _plain(entry: _Entry) -> Any:
    def expected(found: Expected | None) -> Any:
        if found is None:
            return None
        targets = [(*part, t.arrays(), bool(t.estimated)) for part, t in found.targets.items()]
        return targets, found.ties and vars(found.ties)

    def answers(found: Answers | None) -> Any:
        return found and (expected(found.main), expected(found.broadcast), found.device)

    case = {f.name: getattr(entry.case, f.name) for f in fields(Case) if f.name not in _GIVEN}
    for name in _VECTORS:
        case[name] = [list(map(to_data, vectors)) for vectors in case[name]]
    return case, answers(entry.answers), list(map(answers, entry.relaxed))


def _answers(plain: Any) -> Answers:
    def expected(targets: Any, ties: Any) -> Expected:
        found = {Part(*part): Target(**arrays, estimated=flag) for *part, arrays, flag in targets}
        return Expected(found, ties and Ties(**ties))

    main, broadcast, device = plain
    return Answers(expected(*main), broadcast and expected(*broadcast), device)
