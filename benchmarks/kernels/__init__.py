"""Fused PyTorch kernels with hand-written backward passes, some sound and some faulty.

Every forward pass is correct. A faulty kernel lists the dtypes in which its gradient error is at
least ten times that of the noisiest sound kernel of its family. The labels are model-labelled.
"""

from benchmarks.kernels import elementwise, norms, softmax, sums

CASES = [*norms.CASES, *elementwise.CASES, *softmax.CASES, *sums.CASES]
