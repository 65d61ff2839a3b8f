"""The wire format: what is written is read back, and nothing else gets through."""

import contextlib
import io
import json
import pickle
import struct
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from gradoracle._remote import wire
from gradoracle.adapters._training import StepOutcome, TrainingStep, Usage
from gradoracle.adapters.base import Data, Job

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

arrays = hnp.arrays(
    hnp.boolean_dtypes()
    | hnp.integer_dtypes()
    | hnp.unsigned_integer_dtypes()
    | hnp.floating_dtypes()
    | hnp.complex_number_dtypes(),
    hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
)
plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
messages = st.recursive(
    plain
    | st.complex_numbers()
    | st.slices(5)
    | st.just(...)
    | arrays
    | arrays.map(np.transpose)
    | arrays.filter(np.size).map(lambda x: x.flat[0])
    | arrays.map(lambda x: Data(x, x.dtype.name, (2,) * x.ndim, "cpu")),
    lambda items: (
        st.lists(items, max_size=3)
        | st.lists(items, max_size=3).map(tuple)
        | st.dictionaries(st.text(max_size=3), items, max_size=3)
    ),
    max_leaves=6,
)


def dump(message):
    return b"".join(wire.encode(message))


def load(raw):
    return wire.read(io.BytesIO(raw))


def frame(tree, payload=b""):
    text = tree if isinstance(tree, bytes) else json.dumps(tree).encode()
    return b"GOR1" + struct.pack("<I", len(text)) + text + payload


def essence(value):
    """Something that compares equal only for the same types and the same bits."""
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype.name, value.shape, value.astype(value.dtype.name).tobytes()
    if isinstance(value, list | tuple | dict):
        return type(value), list(map(essence, value.items() if type(value) is dict else value))
    return repr(value)


@seeded
@given(messages, messages)
def test_messages_come_back_exactly_and_in_order(first, second):
    stream = io.BytesIO(dump(first) + dump(second))
    assert essence([wire.read(stream), wire.read(stream)]) == essence([first, second])
    assert not stream.read()


def test_the_layout_is_as_described():
    assert dump(("a", np.array([1, 256], ">u2"))) == frame(
        b'["tuple","a",["array","uint16",2]]', b"\x01\x00\x00\x01"
    )


def test_bfloat16_crosses_as_its_bits_or_as_float32():
    bits = np.arange(2**16, dtype=np.uint16)
    numbers = bits.view(ml_dtypes.bfloat16)
    wide = numbers.astype(np.float32)
    for sent, received in [(bits, bits), (numbers, bits), (wide, wide)]:
        assert essence(load(dump(Data(sent, "bfloat16")))) == essence(Data(received, "bfloat16"))
    assert load(dump(Data(np.array(1.5, np.float32), "bfloat16"))).values.shape == ()


def test_an_adapters_records_keep_their_classes():
    x = Data(np.ones(2), "float64")
    message = [Job("sin", [x], {}), Usage([TrainingStep([x, None])]), StepOutcome([x])]
    assert essence(load(dump(message))) == essence(message)


@seeded
@given(messages, st.integers(0, 2**16))
def test_a_message_cut_short_is_never_read(message, place):
    raw = dump(message)
    with pytest.raises(EOFError):
        load(raw[: place % len(raw)])


def reads_plain_data_or_refuses(raw):
    with contextlib.suppress(wire.WireError, EOFError):
        again = dump(load(raw))
        assert dump(load(again)) == again


def test_damaged_messages():
    x = np.arange(6.0).reshape(2, 3)
    data = [Data(x, "float64", (1, 2), "cpu"), Data(x, "bfloat16"), x > 2, np.int8(1)]
    raw = dump(("evaluate", data, {"axis": (0, 1), "at": (slice(1, 2), ...), "z": 1j}))
    random, syntax = np.random.default_rng(0), list(b'[]{}",:-.e0123456789')
    for _ in range(5000):
        damaged = bytearray(raw)
        for place in random.integers(0, len(raw), random.integers(1, 4)):
            damaged[place] = random.choice(syntax) if place % 2 else random.integers(256)
        reads_plain_data_or_refuses(bytes(damaged))


tags = st.sampled_from(
    ["array", "scalar", "data", "dict", "list", "tuple", "slice", "complex", "ellipsis", "eval"]
)
names = st.sampled_from(["float32", "uint16", "bool", "bfloat16", "object", "V8", "U1"])
trees = st.recursive(
    plain | names | st.integers(-1, 3),
    lambda items: (
        st.builds(lambda tag, rest: [tag, *rest], tags | items, st.lists(items, max_size=4))
        | st.dictionaries(names, items, max_size=1)
    ),
    max_leaves=10,
)


@settings(seeded, max_examples=400)
@given(trees, st.binary(max_size=64))
def test_well_formed_nonsense(tree, payload):
    reads_plain_data_or_refuses(frame(tree, payload))


VECTOR = ["array", "float32", 2]


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        (pickle.dumps(np.zeros(3)), "starts with"),
        (b"GOR1\xff\xff\xff\xff", "the limit is"),
        (frame(["array", "object", 1], bytes(8)), "no array has the dtype"),
        (frame(["array", "float32", -1]), "no array has the dtype"),
        (frame(["array", "float64", 2**20, 2**20]), "the limit is"),
        (frame(["array", "float64", 0, 2**70]), "malformed"),
        (frame(["data", VECTOR, "float32", ["tuple", 2**40], None], bytes(8)), "the limit is"),
        (frame(["data", VECTOR, "float32", ["tuple", -1], None], bytes(8)), "do not fit"),
        (frame(["Job", "sin"]), "malformed"),
        (frame(b'["list",' * 40 + b"0" + b"]" * 40), "nested more than"),
        (frame(b"[" * 10**5), "malformed"),
        (frame(b"\xff"), "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(raw, reason):
    with pytest.raises(wire.WireError, match=reason):
        load(raw)


def test_a_claimed_size_reserves_no_memory(tmp_path):
    (tmp_path / "message").write_bytes(frame(["array", "uint8", 2**35], bytes(100)))
    tracemalloc.start()
    try:
        with (tmp_path / "message").open("rb") as file, pytest.raises(EOFError):
            wire.read(file)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("value", [print, {1}, b"bytes", np.array([None]), np.array(["text"])])
def test_only_plain_data_is_written(value):
    with pytest.raises(TypeError, match="not plain data"):
        wire.encode([value])


def test_the_writer_keeps_the_limits_too():
    loop = []
    loop.append(loop)
    for message in (loop, "x" * 2**24, np.broadcast_to(0.0, (2**20, 2**20))):
        with pytest.raises(wire.WireError):
            wire.encode(message)
