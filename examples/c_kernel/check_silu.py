"""A C kernel, checked through ctypes. It needs a C compiler named cc.

Run it with: python examples/c_kernel/check_silu.py
"""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import gradoracle

with tempfile.TemporaryDirectory() as build:
    source, binary = Path(__file__).with_name("silu.c"), f"{build}/silu.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", binary, "-lm"], check=True)
    library = ctypes.CDLL(binary)


def call(function, *arrays):
    # gradoracle also passes strided and broadcast arrays, and the C code reads contiguous ones.
    arrays = [np.asarray(array, np.float32, order="C") for array in arrays]
    result = np.empty_like(arrays[0])
    function(ctypes.c_size_t(result.size), *(array.ctypes for array in (*arrays, result)))
    return result


def forward(x):
    return call(library.silu_forward, x)


def backward(grad, x):
    return call(library.silu_backward, grad, x)


x = np.linspace(-20, 20, 1001, dtype=np.float32)
print(gradoracle.assert_gradients("silu", [x], candidate=(forward, backward)))
