"""The judge's thresholds. The one that the oracle also uses is `_core.answers.ELEMENT_SIGMAS`.

"Fitted" means set by judgement, and tuned with the bounds until the 70 kernels of
benchmarks/accuracy.py had no false alarm and no miss. No such number has a derivation.
"""

# The RMS of error / σ over n elements fails above RMS_SIGMAS + RMS_MARGIN / √n. Both are fitted.
# For scale: the RMS of n normal errors of 2σ varies by √(2 / n), so the margin is 4.2 times that.
RMS_SIGMAS, RMS_MARGIN = 2.0, 6
RMS_SAMPLE = 4096  # The test samples this many elements, at which the margin is under 5% of 2.
# It runs on all, and on the 1/4 and 1/16 with the best SNR if that is 32 elements or more. Fitted.
RMS_DIVISORS, MIN_SUBSET = (1, 4, 16), 32
NOISE_SIGMAS = 3.0  # The largest error of a correct element, and so a row's RMS limit. Fitted.
LINE_QUANTILE = 0.75  # Rows are also tested above this quantile of SNR. Fitted to bfloat16 softmax.

MIN_CHECKED_SHARE = 0.25  # A pass must check this share of the elements with an answer. A policy.
NO_CORRECT_DIGIT = 0.9  # A pass whose best element has this relative error is inconclusive. Policy.
POWER_MARGIN = 1.5  # The RMS, in σ, of the kernel's own noise, which may offset a fault. Fitted.
REFINE_POWER_ABOVE = 1e-4  # Below this power, the RMS test's better figure is not worth its sort.

# Tied elements split a gradient. One that is off an even split by a third of its range gets its
# full σ. Equal shares round alike, so their sum may be off by 2 Σσ. Set by judgement.
TIE_SHARE_SLOPE, TIE_SUM_SIGMAS = 3, 2
PROJECTION_ERROR = 2.0**-48  # Our own error in projecting tied errors: 32 roundings of float64.

# These choose a failure's stated cause, never its verdict: the most roundings that a cast to a
# narrower format, or a narrow accumulator, is taken to explain. Set by judgement.
CAST_ROUNDINGS, ACCUMULATOR_ROUNDINGS = 16, 32
