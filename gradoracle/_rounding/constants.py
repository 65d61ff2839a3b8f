"""The numbers that set σ. Those of sums, linear algebra and `estimate` are beside their rules.

A "rounding" is a relative error of one unit roundoff. "Fitted" is defined in `_judge/limits.py`.
"""

LIBRARY: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh"), (2.0, 0.0)),
    **dict.fromkeys(("cos", "cosh", "erf", "exp", "exp2", "expm1", "logistic"), (2.0, 0.0)),
    **dict.fromkeys(("log", "log1p", "pow", "sin", "sinh", "tan", "tanh", "cbrt"), (2.0, 0.0)),
    **dict.fromkeys(("bessel_i0e", "bessel_i1e", "erf_inv", "erfc"), (4.0, 0.0)),
    **dict.fromkeys(("digamma", "lgamma", "polygamma", "zeta"), (8.0, 1.0)),
    **dict.fromkeys(("igamma", "igammac", "igamma_grad_a"), (64.0, 0.0)),
    "regularized_incomplete_beta": (64.0, 0.0),
}
"""A function's own σ in roundings, and the size below which that is absolute. Set by judgement."""

# The largest errors of a GPU's fast float32 functions, from the table of single-precision intrinsic
# functions in NVIDIA's CUDA C++ Programming Guide. One ulp is at most two roundings.
FAST_EXP_ULPS = 1.173  # __expf errs by 2 + floor(abs(1.173 x)) ulps. LIBRARY covers the 2.
FAST_LOG2_ULPS, FAST_LOG2_ERROR = 2, 2**-22  # __powf is exp2f(y * __log2f(x)).
FAST_ABSOLUTE = {"log": 2**-21.41, "sin": 2**-21.41, "cos": 2**-21.19}
FAST_TANH_ERROR = 2**-11  # Relative. That is a 16-bit result, so only 16-bit kernels may have it.
VENDOR_SIGMAS = 4  # A vendor's largest error counts as this many σ: half of an element's limit.

BRANCH_SIGMAS = 3.0  # How far rounding can move a branch's operand. Fitted.
MAX_COUNTED_TIE = 8  # A sort counts ties up to this size, which exceeds any that a survey samples.
XLA_ROUNDINGS = 32  # The reference's own σ on a device. XLA's log1p measured 120 off near −0.4.
KNOWN_ROUNDING_SIGMAS = 1.9  # A whole row shares this error, so it is kept under the RMS limit, 2.
UNDERFLOW_MARGIN = 16  # Underflow is ignored under 1/16 of a rounding: it would add about 6%.
MAX_RELATIVE_SIGMA = 0.25  # Nothing is checked beyond this, and a run could change a total's sign.

# Sampled runs.
MAX_RUNS = 16
FLOAT64_GAIN = 8.0  # In float64 the drawn errors are this many σ, and the results are scaled back.
FLOAT64_ROOM = 2.0**-40  # Twelve digits. PyTorch's float64 group_norm and std keep no more.
POOLED_SHARE = 0.4  # Of the mean σ along an axis. Fitted.
SMOOTHED_SHARE = 0.5  # Of the σ that an element's neighbours predict. Fitted.
LONG_PRODUCT = 256  # With more terms in each element, a first pass sizes them by a cheap estimate.
