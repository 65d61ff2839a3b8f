"""What programs may rely on. A release may add to this file, and never take from it."""

import inspect
from dataclasses import fields

import click
import pytest

import gradoracle
import gradoracle.testing
from gradoracle.adapters.base import Data, Job
from gradoracle.cli import main

NAMES = {
    gradoracle: "Adapter Cause Finding GradientError Op Reference Report Unsupported Verdict "
    "adapter assert_gradients check_grads check_rules check_step compare define fixtures "
    "from_torch gradcheck "
    "gradgradcheck numerical_gradient reference search watch",
    gradoracle.fixtures: "Fixture find load verify write",
    gradoracle.testing: "SweepCase interpret_triton sweep sweep_fixtures sweep_search",
}
CHECK = (
    "order=1, mode='reverse', params=None, wrt=None, cotangents=None, precision=None, "
    "strict=False, seed=None, device=None"
)
SIGNATURES = {
    gradoracle.adapter: "name, python=None, device=None",
    gradoracle.compare: f"op, inputs, candidate=None, framework=None, {CHECK}, in_place=False",
    gradoracle.check_step: "model, loss, reference=None, gather=None, scale=1, precision=None, "
    "raise_exception=True",
    gradoracle.define: "function=None, name=None, domain=None, samples=(), aliases=(), "
    "formulas=(), elementwise=False, complex=False",
    gradoracle.from_torch: "function",
    gradoracle.gradcheck: "func, inputs, reference=None, kwargs=None, "
    "raise_exception=True, options",
    gradoracle.gradgradcheck: "func, inputs, grad_outputs=None, options",
    gradoracle.numerical_gradient: "fn, inputs",
    gradoracle.reference: "op, inputs, order=1, params=None, wrt=None, cotangents=None, "
    "device=None",
    gradoracle.watch: "model, reference=None, only='*', precision=None, progress=None",
    gradoracle.search: "op, candidate=None, shapes, framework, dtypes='float32', seed=None, "
    "sizes=None, domain=None, prepare=None, examples=200, max_elements=262144, remember=True, "
    "options",
    gradoracle.testing.sweep_search: "op, shapes, dtypes='float32', orders=1, params=None, options",
    gradoracle.Reference.grad: "self, order=1, wrt=0",
    gradoracle.Adapter.array: "self, data",
    gradoracle.Adapter.data: "self, array",
    gradoracle.Adapter.vjp: "self, function, primals, cotangents, nested",
    gradoracle.Adapter.jvp: "self, function, primals, tangents, nested",
    gradoracle.fixtures.find: "folder",
    gradoracle.fixtures.load: "path",
    gradoracle.fixtures.verify: "path, candidate=None, framework=None, device=None, in_place=False",
    gradoracle.fixtures.write: f"path, op, inputs, {CHECK}",
    gradoracle.testing.interpret_triton: "",
    gradoracle.testing.sweep: "op, dtypes='float32', shapes=None, orders=1, params=None",
    gradoracle.testing.sweep_fixtures: "folder, ops=None, dtypes=None",
}
COMMANDS = {
    "ops": "--json",
    "check": "framework --ops --opinfo --samples --dtypes --order --mode --strict --precision "
    "--seed --seeds "
    "--search --python --device --known --write-known --json --junit --html --jobs --scheduler "
    "--timeout --no-cache",
    "fixtures write": "folder --ops --dtypes --order --precision --seed --check",
    "fixtures verify": "folder framework --python --device --jobs --timeout",
    "bench": "--ops --order --sizes --shapes --candidate --in-place --dtype --frameworks --device "
    "--timeout --json --plot",
}


@pytest.mark.parametrize("module", NAMES, ids=lambda module: module.__name__)
def test_names(module):
    assert sorted(module.__all__) == NAMES[module].split()
    assert all(getattr(module, name).__doc__ for name in module.__all__)


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_signatures(function):
    parameters = inspect.signature(function).parameters.values()
    found = [p.name + ("" if p.default is p.empty else f"={p.default!r}") for p in parameters]
    assert ", ".join(found) == SIGNATURES[function]


@pytest.mark.parametrize("words", COMMANDS)
def test_commands(words):
    command = main
    for word in words.split():
        command = command.get_command(click.Context(command), word)
    assert [flag for option in command.params for flag in option.opts] == COMMANDS[words].split()


def test_records():
    def names(record):
        return " ".join(field.name for field in fields(record))

    assert " ".join(gradoracle.Verdict) == "pass unsupported inconclusive imprecise wrong error"
    assert " ".join(gradoracle.Cause) == (
        "forward sign scale missing shape nan-at-zero-cotangent non-finite precision region "
        "layout invalid-subgradient missing-term missing-sum ignored-cotangent transposed shifted "
        "special-value input-range formula grad-mode frozen-input unused-output aliasing "
        "interleaving accumulation checkpoint cotangent-scale masked-cotangent batching "
        "forward-over-reverse in-place not-repeatable unknown"
    )
    assert names(gradoracle.Report) == (
        "verdict op framework dtypes shapes params order seed device findings checks notes "
        "reproducer"
    )
    assert names(gradoracle.Finding) == (
        "order mode kind wrt output verdict name cause detail index got expected allowed failed "
        "size where factor probe errors"
    )
    assert Data._fields == ("values", "dtype", "strides", "device")
    assert " ".join(Job._fields).startswith("function inputs params wrt vectors forward conjugate")
