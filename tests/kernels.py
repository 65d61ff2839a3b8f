"""Ways to write a small PyTorch kernel, sound or faulty."""

import torch

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def kernel(forward, backward):
    """A function with the hand-written `backward(grad, output, *inputs)`."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            output = forward(*inputs)
            ctx.save_for_backward(output, *inputs)
            return output

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Kernel.apply


def tampered(function, change, position=0):
    """`function`, with `change` applied to the gradient of one input."""
    identity = kernel(torch.clone, lambda grad, *_: change(grad))

    def candidate(*inputs, **params):
        return function(
            *(identity(x) if k == position else x for k, x in enumerate(inputs)), **params
        )

    return candidate


def scaled(function, factor, position=0):
    """`function`, with the gradient of one input multiplied by `factor` and rounded once."""
    return tampered(function, lambda g: (g.double() * factor).to(g.dtype), position)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def causes(report):
    return {finding.cause for finding in report.findings}
