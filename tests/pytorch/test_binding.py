"""Every overload of every lowered operator gives each argument to the parameter that means it."""

import inspect
from contextlib import suppress

import numpy as np
import pytest
import torch

import gradoracle
from gradoracle._torch import table
from gradoracle._torch.operators import AtenCall, overloads

OVERLOADS = [
    op
    for name in table.lowerings()
    if (packet := getattr(torch.ops.aten, name, None))
    for op in overloads(getattr(packet, packet.overloads()[0]))
    if "names" not in op._overloadname  # Named tensors are not supported.
]


def bound(op, *optional):
    """Call an operator with each argument's name as its value, and see where the names arrive."""
    names = [a.name for a in op._schema.arguments if not a.has_default_value()]
    call = AtenCall(op, (), {name: name for name in (*names, *optional)})
    for lowering in table.lowerings()[call.name]:
        args, kwargs = call.arguments(lowering.positions)
        with suppress(TypeError):
            return lowering.signature.bind(*args, **kwargs, **dict.fromkeys(lowering.keywords))
    return None


def test_every_overload_has_a_lowering():
    assert len(OVERLOADS) > 300
    assert [op for op in OVERLOADS if not bound(op)] == []


def test_no_parameter_gets_another_argument():
    meanings = {}
    for op in OVERLOADS:
        own = [a.name for a in op._schema.arguments]
        for found in filter(None, (bound(op, name) for name in own)):
            for parameter, argument in found.arguments.items():
                if not isinstance(argument, str):
                    continue
                default = found.signature.parameters[parameter].default
                if parameter in own or default is not inspect.Parameter.empty:
                    assert argument == parameter, op
                key = op.overloadpacket, id(found.signature), parameter
                assert meanings.setdefault(key, argument) == argument, op


def test_defaults_are_those_of_the_schema():
    for op in OVERLOADS:
        parameters = bound(op).signature.parameters
        for a in op._schema.arguments:
            ours = parameters.get(a.name)
            if ours and a.has_default_value() and ours.kind is not ours.VAR_KEYWORD:
                assert ours.default == (None if a.default_value == [] else a.default_value), op


INDEX = torch.tensor([[2, 0], [1, 1]])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.scatter(1, INDEX[:1], 2.0) * x.scatter(1, INDEX[:1], x[1:, :2]),
        lambda x: x.detach().scatter(1, INDEX, 2.0, reduce="add") * x,
        lambda x: x[0, 0].scatter(0, INDEX[0, 1], x[1, 1]),
        lambda x: x * torch.arange(3) + x * x * torch.arange(2, 5) + torch.arange(1, 7, 2),
        lambda x: torch.eye(2, dtype=x.dtype) @ x @ torch.eye(3, 2, dtype=x.dtype),
        lambda x: torch.ops.aten.norm(x, 3, [1], True) + torch.ops.aten.norm(x, None, [0]),
        lambda x: torch._native_batch_norm_legit(x, None, None, True, 0.1, 0.5)[0],
        lambda x: x.max(1, True)[0] + x.max() + x.prod(0) + x.prod() + x.median(0)[0],
    ],
)
def test_overloads_that_differ_in_their_arguments_agree_with_autograd(function):
    x = torch.tensor([[0.3, -1.2, 0.8], [1.5, 0.4, -0.6]], dtype=torch.float64, requires_grad=True)
    y = function(x).sin()
    found = gradoracle.reference(gradoracle.from_torch(lambda x: function(x).sin()), [x])
    np.testing.assert_allclose(found.value, y.detach(), atol=1e-12)
    np.testing.assert_allclose(found.grad(), torch.autograd.grad(y.sum(), x)[0], atol=1e-12)
