"""The path of a real run: how often each loop turned, and which branches were ever taken.

Both classes read the same jaxpr, which `Retracer` has made, and know a loop by its equation.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradoracle._core.formats import format_of, has_format
from gradoracle._derivatives.replay.retrace import Retracer, cast
from gradoracle._graph.program import flatten
from gradoracle._graph.types import Array, Equation, Jaxpr, type_of

Path = dict[Equation, list[np.ndarray]]
"""For each run of a `while` its number of turns, and for each run of a `cond` its branch."""
_ENDLESS = 2**29


class Variation(NamedTuple):
    """Changes to a solver, which show how large its own error is."""

    factor: Any = 1.0
    """Multiplies each number whose gradient is stopped inside a loop."""
    runs_on: Any = False
    """Whether a loop that stops on a tolerance turns as often again."""


def _where(going: Array, new: Any, old: Any) -> Any:
    """A loop's next state. In a batch of loops, `going` has an entry for each."""

    def choose(a: Array, b: Array) -> Array:
        return lax.select(lax.broadcast_in_dim(going, a.shape, range(going.ndim)), a, b)

    return jax.tree.map(choose, new, old)


def _counted(
    test: Any, body: Any, start: Any, most: int, runs_on: Any = False
) -> tuple[Array, Any]:
    """Run a loop for at most so many turns, and return when its test first failed.

    With `runs_on`, it then turns as often again.
    """

    def advance(carried: Any) -> Any:
        going, turn, end, state = carried
        state = _where(going, body(state), state) if going.ndim else body(state)
        end = jnp.where(test(state), end, jnp.minimum(end, turn + 1))
        return turn + 1 < last(end), turn + 1, end, state

    def last(end: Array) -> Array:
        return jnp.where(runs_on, jnp.minimum(2 * end + 2, most), end)

    end = jnp.where(test(start), np.int32(most), np.int32(0))
    first = last(end) > 0, np.int32(0), end, start
    return lax.while_loop(lambda carried: carried[0].any(), advance, first)[2:]


@dataclass
class _Recorder(Retracer):
    path: Path = field(default_factory=lambda: defaultdict(list))

    def note(self, eqn: Equation, value: Array) -> None:
        jax.debug.callback(lambda x: self.path[eqn].append(np.array(x)), value, ordered=True)

    def run_cond(self, eqn: Equation, index: Array, *operands: Array) -> list[Array]:
        self.note(eqn, index)
        return super().run_cond(eqn, index, *operands)

    def run_while(self, eqn: Equation, *operands: Array) -> list[Array]:
        turns, state = _counted(*self.loop(eqn, *operands), _ENDLESS)
        self.note(eqn, turns)
        return state


def record(jaxpr: Jaxpr, inputs: Sequence[Array], *, outputs: bool) -> tuple[Path, list[Array]]:
    """Compile and run a jaxpr in its own dtypes. Without `outputs`, only the path is computed."""
    recorder = _Recorder(keeps_rules=True, keeps_foreign=True)
    results = jax.jit(lambda *xs: recorder.run(jaxpr, *xs)[: None if outputs else 0])(*inputs)
    jax.effects_barrier()
    return dict(recorder.path), results


def ends_on_a_value(eqn: Equation) -> bool:
    """Whether floating-point numbers decide when a while loop ends, and not just a counter."""
    if eqn.primitive.name != "while":
        return False
    test, body = (flatten(eqn.params[key]) for key in ("cond_jaxpr", "body_jaxpr"))
    places: set[int] = set()
    steps, count = list(test.steps), len(body.outputs)
    for program in (test, *[body] * count):
        part = test if program is test else body.only([body.outputs[k] for k in places])
        read = {slot for step in part.steps for slot in step.inputs} | set(part.outputs)
        state = part.inputs[len(part.inputs) - count :]
        places |= {k for k, slot in enumerate(state) if slot in read}
        steps += part.steps
    types = [*(t for step in steps for t in step.types), *(type_of(eqn.outvars[k]) for k in places)]
    return any(jnp.issubdtype(t.dtype, jnp.inexact) for t in types)


@dataclass
class Follower(Retracer):
    """Runs a jaxpr in float64, without the branches that the real run never took.

    Those often raise an error, and the oracle would compute every branch.
    """

    path: Path = field(default_factory=dict)
    is_pinned: bool = True
    """Whether each loop turns as often as it really did, so that it can be differentiated."""
    variation: Variation | None = None
    """Given for finite differences, for which nothing is rounded to a narrower dtype either."""
    depth: int = 0
    cursors: dict[int, Array] = field(default_factory=dict)
    """For each loop whose length varies, by its place in `path`, how often it has been run."""

    def __call__(self, jaxpr: Jaxpr, *inputs: Array) -> list[Array]:
        varying = (np.ptp(turns) and e.primitive.name == "while" for e, turns in self.path.items())
        self.cursors = {k: jnp.int32(0) for k, own in enumerate(varying) if own and self.is_pinned}
        return self.run(jaxpr, *inputs)

    def apply(self, eqn: Equation, *operands: Array) -> list[Array]:
        name = eqn.primitive.name
        if name in ("scan", "while"):
            self.depth += 1
            results = super().apply(eqn, *operands)
            self.depth -= 1
            return results
        if name == "stop_gradient" and self.depth and self.variation:
            return [x * self.variation.factor if has_format(x.dtype) else x for x in operands]
        if self.is_pinned and name == "nextafter":
            return [jnp.broadcast_to(operands[0], self.types(eqn.outvars)[0].shape)]
        if not self.variation and name == "convert_element_type":
            old, new = (type_of(var).dtype for var in (*eqn.invars, *eqn.outvars))
            if has_format(old) and has_format(new) and format_of(new).unit > format_of(old).unit:
                return [cast(cast(operands[0], new), self.dtype(new))]  # The kernel rounds here.
        return super().apply(eqn, *operands)

    def threaded(self, function: Callable[..., Any], cursors: Any, *arguments: Any) -> Any:
        """Call a function that may move the cursors, inside a loop or a branch."""
        self.cursors = dict(cursors)
        return function(*arguments), self.cursors

    def run_cond(self, eqn: Equation, index: Array, *operands: Array) -> list[Array]:
        taken = np.unique(self.path.get(eqn, [0]))
        branches = [partial(self.run, eqn.params["branches"][k]) for k in taken]
        choice = sum(jnp.int32(index >= k) for k in taken[1:])
        threaded = [partial(self.threaded, branch) for branch in branches]
        results, self.cursors = lax.switch(choice, threaded, self.cursors, *operands)
        return results

    def scan(self, advance: Any, start: Any, *others: Any) -> Any:
        def step(carried: Any, row: Any) -> Any:
            (state, outputs), cursors = self.threaded(advance, carried[1], carried[0], row)
            return (state, cursors), outputs

        (state, self.cursors), stacked = lax.scan(step, (start, self.cursors), *others)
        return state, stacked

    def run_while(self, eqn: Equation, *operands: Array) -> list[Array]:
        test, body, start = self.loop(eqn, *operands)
        table = np.array(self.path.get(eqn, [0]))
        if self.variation and not self.is_pinned:
            most = 10 * int(table.max()) + 1000  # Away from the real inputs, it may never end.
            runs_on = ends_on_a_value(eqn) and self.variation.runs_on
            turns, state = _counted(test, body, start, most, runs_on)
            lost = [x * np.nan if jnp.issubdtype(x.dtype, jnp.inexact) else x for x in state]
            return _where(turns < most, state, lost)
        if not np.ptp(table):
            return self.scan(lambda state, _: (body(state), None), start, None, int(table.max()))[0]
        place = list(self.path).index(eqn)
        turns = lax.dynamic_index_in_dim(table, self.cursors[place], keepdims=False)
        self.cursors = self.cursors | {place: self.cursors[place] + 1}

        def advance(state: list[Array], turn: Array) -> Any:
            before, state = self.cursors, _where(turn < turns, body(state), state)
            self.cursors = _where(turn < turns.max(), self.cursors, before)
            return state, None

        return self.scan(advance, start, np.arange(table.max(), dtype=np.int32))[0]
