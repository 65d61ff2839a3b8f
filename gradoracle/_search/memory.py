"""Keep the recipe of a failure on disk, so that the next search tries it first.

Only the recipe is kept, never a verdict. A file that cannot be read or written only costs time.
"""

import contextlib
import hashlib
import json
from typing import Any

import platformdirs

from gradoracle._search.space import Recipe, Space


class LastFailure:
    """The last failure of one kernel in one space of inputs."""

    def __init__(self, space: Space, *identity: Any) -> None:
        names = [_name(each) for each in identity]
        text = repr([names, space.sizes.axes, space.dtype.name, space.limits])
        name = hashlib.sha256(text.encode()).hexdigest()[:32]
        self.path = platformdirs.user_cache_path("gradoracle", appauthor=False) / "failures" / name
        self.limits = space.limits

    def recall(self) -> tuple[Recipe, int] | None:
        """The recipe, and the seed of the cotangents under which it failed."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            *recipe, seed = map(int, json.loads(self.path.read_text()))
            if seed >= 0 and all(0 <= k < n for k, n in zip(recipe, self.limits, strict=True)):
                return tuple(recipe), seed
        return None

    def keep(self, recipe: Recipe, seed: int) -> None:
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(json.dumps([*recipe, seed]))


def _name(thing: Any) -> str:
    """A name that is the same in the next process, which an object's address is not."""
    if isinstance(thing, tuple):
        return " ".join(map(_name, thing))
    if not callable(thing) or hasattr(thing, "name"):
        return str(getattr(thing, "name", thing))
    owner = getattr(thing, "__self__", None) or thing
    owner = owner if hasattr(owner, "__qualname__") else type(owner)
    return f"{getattr(owner, '__module__', '')}.{owner.__qualname__}"
