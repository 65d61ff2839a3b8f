"""What the kernels of second order share."""

from collections.abc import Callable

from torch import Tensor
from torch.autograd import Function

from benchmarks.kernels.toolkit import F32, F64, Family

DTYPES = (F32, F64)


def family(name: str, definition: Callable, kernel: type[Function], inputs: Callable) -> Family:
    """The family of a kernel whose last argument names its variant."""

    def build(variant: str) -> Callable:
        return lambda *tensors: kernel.apply(*tensors, variant)

    return Family(name, None, build, inputs, definition, DTYPES)


def segment_sum(values: Tensor, index: Tensor, size: int) -> Tensor:
    return values.new_zeros((size, *values.shape[1:])).index_add(0, index, values)


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)
