"""The numbers that can move a verdict, each with its source or the kernel that needs it.

σ is the scale of the rounding error that a correct kernel may have in one element. A "rounding"
is a relative error of one unit roundoff. Vendors' figures for their functions are in
`_rounding/library.py`. The kernels that are named here are in `tests/judge`.
"""

# How rarely a correct kernel is blamed, if its errors are normal and no larger than σ says.
FALSE_ALARMS = 1e-6
ELEMENT_SIGMAS = 8.0  # One of 2²⁸ elements exceeds this with probability 3e-7.
GROUP_MARGIN = 6.0  # The mean or RMS of n errors is 6 / √n too large with probability 2e-8.
LIKELY_SIGMAS = 3.0  # How far rounding is likely to move one number, such as a branch's operand.

# Errors that elements share do not average out.
SHARED_IN_ARRAY = 2.0  # In σ. Equal inputs round alike, each by up to a whole rounding.
SHARED_IN_SLICE = 3.0  # A row also shares the error of its normaliser, as in softmax.
MIN_GROUP = 8  # Fewer elements do not show their scatter, and may all be exactly 0 by chance.
MIN_CHECKED_SHARE = 0.25  # A pass must check this share of the elements. This is a policy.

# Room for a kernel whose algebra differs from the definition's.
POOLED_SHARE = 0.4  # Of the neighbours' σ. A total less a prefix gives 0 with the total's error.
MAX_DEPTH = 256  # A chunked recurrence loses a rounding in each step, but restarts after so many.
MIN_RECURRENCE = 32  # A longer chain may be such a recurrence, as in gated linear attention.
FLOAT64_ROOM = 2.0**-40  # Twelve digits. PyTorch's float64 group_norm and std keep no more.
SPLIT_TERMS, SPLIT_PARTS = 128, 32  # The shortest part of a split product, and the most parts.

# A recurrence whose forward carries float32, and whose backward carries 16 bits.
EAGER_ROUNDINGS = 3.0  # σ must be this many roundings, or one stored result could explain an error.
EAGER_ERROR = 0.2  # In σ. Eager code errs by more, and a fused forward by under a third of it.

# The error of single steps, in roundings.
DIRECT_ROUNDINGS = 2.5  # The backward error of LAPACK's LU and QR and of an FFT, per √log₂(size).
ROUTINE_ROUNDINGS = 6.0  # The same for its SVD, and for any primitive of which nothing is known.
LONG_SUM, LOST_PER_TERM = 2**12, 1 / 400  # Softmax over GPT-2's vocabulary drops small terms.
LANES = 16  # Partial sums in AVX-512. Only the one with the largest term drops the small ones.
XLA_ROUNDINGS = 32  # The reference's own σ on a device. XLA's log1p measured 120 off near −0.4.
MAX_RELATIVE_SIGMA = 0.25  # Nothing is checked beyond this, and a run could change a total's sign.

# The runs that measure σ, and those that try the ways to take open branches.
MAX_RUNS = 16
FLOAT64_GAIN = 8.0  # A drawn error of one float64 rounding would be lost as it is added.
SURVEY_RUNS, MAX_TIE = 64, 5  # A member of such a tie never wins with probability (4/5)⁶² = 1e-6.
MAX_SURVEYED_BRANCHES = 16  # A deep ReLU network has more open branches. They then count as noise.
MIN_COTANGENT = 0.5  # The smallest that we draw. A kernel may overflow before it multiplies by it.
