"""The judge's thresholds. Those that the oracle also uses are derived in `_core/answers.py`.

"Fitted" means set by judgement, and tuned with the bounds until the kernels of
benchmarks/accuracy.py had no false alarm and no miss. No such number has a derivation.
"""

RMS_SAMPLE = 4096  # The test samples this many elements, at which the margin is under 5% of 2.
# It runs on all, and on the 1/4 and 1/16 with the best SNR if that is 32 elements or more. Fitted.
RMS_DIVISORS, MIN_SUBSET = (1, 4, 16), 32
LINE_SIGMAS = 3.0  # A row may share one error, so its RMS limit starts here, and not at 2. Fitted.
LINE_QUANTILE = 0.75  # Rows are also tested above this quantile of SNR. Fitted to bfloat16 softmax.

MIN_CHECKED_SHARE = 0.25  # A pass must check this share of the elements with an answer. A policy.
NO_CORRECT_DIGIT = 0.9  # A pass whose best element has this relative error is inconclusive. Policy.
REFINE_POWER_ABOVE = 1e-4  # Below this power, the RMS test's better figure is not worth its sort.

# Tied elements split a gradient. One that is off an even split by a third of its range gets its
# full σ. Equal shares round alike, so their sum may be off by 2 Σσ. Set by judgement.
TIE_SHARE_SLOPE, TIE_SUM_SIGMAS = 3, 2
PROJECTION_ERROR = 2.0**-48  # Our own error in projecting tied errors: 32 roundings of float64.

# These choose a failure's stated cause, never its verdict: the most roundings that a cast to a
# narrower format, or a narrow accumulator, is taken to explain. Set by judgement.
CAST_ROUNDINGS, ACCUMULATOR_ROUNDINGS = 16, 32
# Likewise, the fewest failing elements that show whether an error is rounding, and the share of a
# sum's square below which the sum as a whole counts as missing. A sum of two, less one, holds 0.5.
MIN_PATTERN, MISSING_SUM_SHARE = 3, 0.6
MIN_FORMULA_SHARE = 0.02  # Fewer wrong elements than this are too scattered for a wrong formula.
SCALE_POWER_MARGIN = (
    1.3  # A kernel's own error in scale is a fraction of its bound, and may offset a fault.
)
# A kernel counts as fused if the RMS of its value's error / σ is below this. Code that rounds every
# step has about 0.42, and PyTorch's operators, which fuse a few steps each, have over half of that.
FUSED_EVIDENCE = 0.12
STRETCHES = 64  # The RMS test also runs on the best elements of this many stretches of a block.

# A failure is tried again in a narrower format only if its relative error is within this factor of
# one rounding (or the second, for a running sum), and below the third. They only save time.
MOST_ROUNDINGS, MOST_SUMMED_ROUNDINGS, MAX_ROUNDING_ERROR = 256, 1024, 0.25
