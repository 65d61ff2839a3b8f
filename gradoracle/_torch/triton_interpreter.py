"""Complete Triton's interpreter, so that kernels written for a GPU run on the CPU.

The interpreter computes with NumPy. As shipped it does arithmetic on the bits of bfloat16, lacks
libdevice, leaves some scalars as Python numbers, and asks a driver to time configurations.
"""

import builtins
import os
from collections.abc import Callable, Iterator
from functools import cache, reduce
from importlib import import_module, metadata
from typing import Any

import ml_dtypes
import numpy as np
from scipy import special

SUPPORTED = ("3.2", "3.3", "3.4", "3.5", "3.6", "3.7", "3.8", "3.9")
"""The releases of Triton whose private names are the ones replaced here."""

_SAME_IN_NUMPY = """
    abs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2 expm1 floor fmod
    hypot isinf isnan log log10 log1p log2 pow rint signbit sin sinh sqrt tan tanh trunc
"""
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    **{name: getattr(special, name) for name in ("erf", "erfc", "erfcx", "erfinv", "exp10")},
    **{f"fast_{name}f": getattr(np, name) for name in ("cos", "exp", "log", "log2", "sin", "tanh")},
    "fast_dividef": np.divide,
    "fast_powf": np.power,
    "fma": lambda a, b, c: a * b + c,
    "lgamma": special.gammaln,
    "nearbyint": np.rint,
    "normcdf": special.ndtr,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


@cache
def interpret() -> None:
    """Check Triton's version, switch it to its interpreter, and complete that."""
    wanted = "install a supported release with: pip install 'gradoracle[triton]'"
    try:
        version = metadata.version("triton")
    except metadata.PackageNotFoundError:
        raise ModuleNotFoundError(f"Triton is not installed; {wanted}", name="triton") from None
    if ".".join(version.split(".")[:2]) not in SUPPORTED:
        raise RuntimeError(
            f"interpret_triton() supports Triton {SUPPORTED[0]} to {SUPPORTED[-1]}, not {version}; "
            + wanted
        )
    os.environ["TRITON_INTERPRET"] = "1"
    interpreter = import_module("triton.runtime.interpreter")
    for complete in (_launches, _formats, _arithmetic, _scalars, _libdevice):
        complete(interpreter)


def _launches(interpreter: Any) -> None:
    """Interpret kernels that were defined earlier too, and take the first configuration."""
    runtime = interpreter.triton.runtime
    interpreted = cache(interpreter.InterpretedFunction)
    runtime.JITFunction.run = lambda self, *args, **kw: interpreted(self.fn).run(*args, **kw)
    runtime.JITFunction.__call__ = lambda self, *args, **kw: interpreted(self.fn)(*args, **kw)
    prune = runtime.Autotuner.prune_configs
    runtime.Autotuner.prune_configs = lambda self, kwargs: prune(self, kwargs)[:1]
    # Before Triton 3.8, it asks a GPU's driver for a timer even if one configuration is left.
    runtime.Autotuner._bench = lambda self, *args, **kw: [0.0]
    runtime.Autotuner.check_disk_cache = lambda self, key, configs, choose: choose()
    create, untimed = runtime.Autotuner.__init__, {"do_bench": lambda *args, **kw: [0.0]}
    runtime.Autotuner.__init__ = lambda self, *args, **kw: create(self, *args, **kw | untimed)

    # Every call of a device function, such as tl.sum, patches the whole language again, which
    # takes most of a kernel's time. Once for each module and launch is enough.
    launch, patch, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set[str]()

    def run(self: Any, *args: Any, **kwargs: Any) -> None:
        patched.clear()
        if hasattr(interpreter, "RESERVED_KWS"):  # Triton 3.2 lists too few of its launch options.
            kwargs = {k: x for k, x in kwargs.items() if k in (*self.arg_names, "warmup")}
            interpreter.RESERVED_KWS = ()  # It would drop them even if the kernel takes them.
        with np.errstate(all="ignore"):  # Masked lanes may hold anything.
            launch(self, *args, **kwargs)

    def patch_once(function: Any) -> Any:
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = run, patch_once


def _formats(interpreter: Any) -> None:
    """Hold bfloat16 as numbers, and round every cast to nearest, as a GPU does."""
    tl, builder, handle = interpreter.tl, interpreter.InterpreterBuilder, interpreter.TensorHandle
    held, convert = interpreter._get_np_dtype, builder.create_fp_to_fp
    float8 = {tl.float8e4nv: ml_dtypes.float8_e4m3fn, tl.float8e5: ml_dtypes.float8_e5m2}
    bfloat16, known = np.dtype(ml_dtypes.bfloat16), dict[str, np.dtype]()

    def dtype(kind: Any) -> np.dtype:
        name = kind.scalar.name
        if name not in known:
            known[name] = bfloat16 if name == "bf16" else held(kind)
        return known[name]

    def cast(self: Any, x: Any, kind: Any) -> Any:
        return handle(x.data.astype(dtype(kind)), kind.scalar)

    def cast_floats(self: Any, x: Any, kind: Any, rounding: Any) -> Any:
        source, target = x.dtype.scalar, kind.scalar
        exotic = any(t.is_fp8() and t not in float8 for t in (source, target))
        if exotic or rounding == interpreter._ir.ROUNDING_MODE.RTZ:
            return convert(self, x, kind, rounding)
        data = x.data.view(float8.get(source, x.data.dtype)).astype(np.float64)
        if target in float8:  # These casts saturate.
            largest = float(ml_dtypes.finfo(float8[target]).max)
            return handle(data.clip(-largest, largest).astype(float8[target]).view("u1"), target)
        return handle(data.astype(dtype(target)), target)

    def load(self: Any, pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
        if not pointers.get_element_ty().is_bf16():
            return masked_load(self, pointers, mask, other, *rest)
        bits = handle(pointers.data, tl.pointer_type(tl.uint16))  # The C++ loader lacks bfloat16.
        other = None if other is None else handle(other.data.view(np.uint16), tl.uint16)
        return handle(masked_load(self, bits, mask, other, *rest).data.view(bfloat16), tl.bfloat16)

    def store(self: Any, pointers: Any, x: Any, *rest: Any) -> None:
        bits = handle(x.data.view(np.uint16), tl.uint16) if x.dtype.is_bf16() else x
        masked_store(self, pointers, bits, *rest)

    builder.get_bf16 = lambda self, value: handle(np.array([value], bfloat16), tl.bfloat16)
    masked_load, masked_store = builder.create_masked_load, builder.create_masked_store
    builder.create_masked_load, builder.create_masked_store = load, store
    interpreter._get_np_dtype, builder.cast_impl, builder.create_fp_to_fp = dtype, cast, cast_floats


def _arithmetic(interpreter: Any) -> None:
    """Compute sums, products, atomic additions and exp with a GPU's roundings."""
    tl, builder, handle = interpreter.tl, interpreter.InterpreterBuilder, interpreter.TensorHandle
    dot, atomic = builder.create_dot, builder.create_atomic_rmw
    hints = [None] * (builder.create_store.__code__.co_argcount - 3)  # Two before Triton 3.9

    def wide(data: np.ndarray) -> np.ndarray:
        return data.astype(np.float32) if data.dtype.name in ("bfloat16", "float16") else data

    def total(self: Any, x: Any) -> Any:
        found = np.sum(wide(x.handle.data), self.axis, keepdims=self.keep_dims)
        return self.to_tensor(found.astype(x.handle.data.dtype), x.dtype)

    def product(self: Any, a: Any, b: Any, *rest: Any) -> Any:
        a, b = (self.cast_impl(x, tl.float32) if x.dtype.is_bf16() else x for x in (a, b))
        return dot(self, a, b, *rest)

    def update(self: Any, kind: Any, pointers: Any, x: Any, mask: Any, *rest: Any) -> Any:
        if x.dtype not in (tl.bfloat16, tl.float16) or kind != interpreter._ir.ATOMIC_OP.FADD:
            return atomic(self, kind, pointers, x, mask, *rest)
        before = np.zeros(x.data.shape, x.data.dtype)
        for index in zip(*np.nonzero(mask.data)):  # One at a time, since addresses may repeat.
            pointer = handle(np.array([pointers.data[index]]), pointers.dtype)
            old = self.create_load(pointer, *hints, False).data
            self.create_store(pointer, handle(old + x.data[index], x.dtype), *hints)
            before[index] = old[0]
        return handle(before, x.dtype)

    def exp(self: Any, x: Any) -> Any:
        fast = x.data.dtype == np.float32
        return self.unary_op(
            x, (lambda v: np.exp2(v * np.float32(np.log2(np.e)))) if fast else np.exp
        )

    interpreter.ReduceOps.sum, builder.create_dot = total, product
    builder.create_atomic_rmw, builder.create_exp = update, exp


def _scalars(interpreter: Any) -> None:
    """Give float arguments, loop counters and comparisons the types of a compiled kernel."""
    tl, convert, patch = interpreter.tl, interpreter._implicit_cvt, interpreter._patch_lang_core

    def argument(x: Any) -> Any:
        if isinstance(x, float):
            return tl.tensor(interpreter.interpreter_builder.get_fp32(x), tl.float32)
        return convert(x)

    class Counter(int):
        """An integer, so that it still serves as a constant, with the methods of a tensor."""

        def __getattr__(self, name: str) -> Any:
            return getattr(convert(int(self)), name)

    def closed(operator: Callable[[int, Any], Any]) -> Callable[[int, Any], Any]:
        return lambda a, b: Counter(y) if type(y := operator(a, b)) is int else y

    for name in ("add", "sub", "mul", "floordiv", "mod"):
        for method in (f"__{name}__", f"__r{name}__"):
            setattr(Counter, method, closed(getattr(int, method)))

    def count(*bounds: Any, step: Any = None, **hints: Any) -> Iterator[Counter]:
        if step is not None:
            bounds = (0, *bounds, step)[-3:]
        return map(Counter, builtins.range(*bounds))

    def patch_core(language: Any, *scope: Any) -> None:
        patch(language, *scope)  # From Triton 3.6, a scope undoes the patches after a launch.
        assign = scope[0].set_attr if scope else setattr
        assign(language, "range", count)
        # Before Triton 3.7, a scalar becomes an index in a way that NumPy 2.4 refuses.
        assign(language.tensor, "__index__", lambda self: int(self.handle.data.item()))

    def visit_for(self: Any, node: Any) -> Any:
        call = self.generic_visit(node).iter
        if getattr(getattr(call, "func", None), "id", None) == "range":
            call.func.id = "_counting_range"  # Kernels see the names of the interpreter's module.
        return node

    def binary(self: Any, *arguments: Any) -> Any:
        # A comparison keeps its operands' dtype, so a scalar one would be broadcast as a number.
        found = binary_op(self, *arguments)
        return interpreter.TensorHandle(found.data, tl.int1) if found.data.dtype == bool else found

    binary_op = interpreter.InterpreterBuilder.binary_op
    interpreter.InterpreterBuilder.binary_op = binary
    interpreter._implicit_cvt, interpreter._patch_lang_core = argument, patch_core
    interpreter._counting_range, interpreter.ASTTransformer.visit_For = count, visit_for


def _libdevice(interpreter: Any) -> None:
    """Give libdevice's functions a body. In the interpreter they would return None."""
    tl = interpreter.tl

    def semantic(name: str, *arguments: Any) -> Any:
        if hasattr(interpreter, "interpreter_semantic"):  # From Triton 3.4
            return getattr(interpreter.interpreter_semantic, name)(*arguments)
        return getattr(tl.semantic, name)(*arguments, interpreter.interpreter_builder)

    def call(name: str, arguments: tuple[Any, ...]) -> Any:
        if name not in _LIBDEVICE:
            raise NotImplementedError(f"libdevice.{name} cannot run on the CPU")
        tensors = [semantic("to_tensor", x) for x in arguments]
        like = reduce(lambda a, b: semantic("binary_op_type_checking_impl", a, b)[0], tensors)
        found = _LIBDEVICE[name](*(x.handle.data.astype(np.float64) for x in tensors))
        kind = tl.int1 if found.dtype == bool else like.dtype
        data = found.astype(interpreter._get_np_dtype(kind))
        shaped = tl.block_type(kind, like.type.shape) if like.type.is_block() else kind
        return tl.tensor(interpreter.TensorHandle(data, kind), shaped)

    def body(*arguments: Any, _call: Any, _name: str, **unused: Any) -> Any:
        return _call(_name, arguments)

    # Each body is replaced in place, since a kernel's module may already have imported the name.
    for place in ("libdevice", "cuda.libdevice", "hip.libdevice"):
        module = import_module(f"triton.language.extra.{place}")
        for name, function in list(vars(module).items()):
            if getattr(function, "__module__", None) == module.__name__:
                inner = getattr(function, "__wrapped__", function)
                inner.__code__, inner.__defaults__ = body.__code__, None
                inner.__kwdefaults__ = {"_call": call, "_name": name}
                if inner is not function:  # The wrapper refuses calls from outside a compiler.
                    setattr(module, name, inner)
