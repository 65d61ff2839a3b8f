"""Language-model kernels with hand-written backward passes, some sound and some faulty.

Each uses another algorithm than the formula that it implements, and every forward pass is correct.
A faulty kernel lists the dtypes in which its gradient error is at least ten times that of the
noisiest sound kernel of its family. The labels are model-labelled.
"""

from benchmarks.fused import (
    attention,
    experts,
    linear_attention,
    linear_cross_entropy,
    recurrence,
    residual_norm,
    swiglu_stack,
)

CASES = [
    *attention.CASES,
    *linear_attention.CASES,
    *linear_cross_entropy.CASES,
    *experts.CASES,
    *residual_norm.CASES,
    *recurrence.CASES,
    *swiglu_stack.CASES,
]
