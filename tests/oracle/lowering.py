"""Lower the oracle's program for CUDA, which needs no GPU."""

import jax

from gradoracle._api.call import prepare
from gradoracle._catalogue import resolve
from gradoracle._graph.settings import own_settings
from gradoracle._oracle import effort
from gradoracle._oracle.assembly import Recipe, assemble
from gradoracle._oracle.execute import interpret
from gradoracle._oracle.problem import Problem
from gradoracle._rounding import Tracked


def lowered_for_cuda(op, inputs, order=1, **settings):
    case, definition, _ = prepare(resolve(op), inputs, order=order)
    problem = Problem(definition.derivatives(case), case, case.claimed, "cuda")
    arithmetic = problem.arithmetic(case.parts()[0])
    interpreter = effort.choose(problem, arithmetic).interpreter
    vars(interpreter).update(settings, xp=jax.numpy)
    assembly = assemble([problem], Recipe(arithmetic))

    def run(*arrays):
        inputs = list(map(Tracked, arrays))
        outputs, _ = interpret(interpreter, assembly.program, inputs, not problem.is_sampled)
        return [(y.value, y.sigma) for y in outputs]

    with own_settings():
        return jax.export.export(jax.jit(run), platforms=["cuda"])(*assembly.arguments([problem]))
