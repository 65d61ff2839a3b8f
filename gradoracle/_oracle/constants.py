"""The oracle's thresholds. One without a stated reason was set by judgement, and not derived."""

# An element is checked if its bound is below its reference, or else is negligible, meaning below:
NEGLIGIBLE_ROUNDINGS = 48  # this many roundings of the cotangent's scale,
GROWTH_PER_ORDER, MAX_NEGLIGIBLE = 3, 1e-3  # tripled per order up to 0.1%, fitted to (√x·√x − x)²,
NEGLIGIBLE_UNDERFLOWS = 4  # plus the bound of this many underflows;
NORMWISE_NEGLIGIBLE = 1e-3  # or, if the bound is normwise, this share of the largest element.

MIN_COTANGENT = 0.5  # The smallest that we draw. A kernel may overflow before it multiplies by it.
MAX_RESCALE = 4  # Targets are rescaled by at most this. Drawn cotangents need 1.25 / 0.5 = 2.5.
RESCALE_ERROR = 2.0**-53  # The σ added for rescaling in float64: one rounding.

# `reference` gives NaN where it has fewer than four sure digits, unless, as at a root, the bound
# is below the second share of the cotangents or of the other elements.
MAX_RELATIVE_ERROR, MAX_ABSOLUTE_ERROR = 1e-4, 1e-9

# A survey of open branches has (samples, the largest tie it trusts them to cover, `Survey.margin`).
# A given member of a tie never wins with probability (4/5)⁶² = 1e-6, or with few (1/2)¹⁴ = 6e-5.
MANY_SAMPLES, FEW_SAMPLES = (64, 5, 1.0), (16, 2, 2.0)
LARGE_SURVEY = 250_000  # Above this many elements it takes few samples, to save time and memory.
COMPLEX_SPREAD_SIGMAS = 4  # The spread of complex samples counts as 4σ, half an element's bound.
MIN_RANGE, SAME_SAMPLE = 1e-14, 1e-12  # Smaller relative differences are float64's own rounding.
MIN_DIRECTION_SIGMAS = 0.5  # Samples that vary by less in some direction do not make it valid.
MAX_SURVEYED_BRANCHES = 16  # With more branches open through rounding, flips count as noise.

MAX_DEPTH = 256  # A kernel restarts a long recurrence from float32 at least every so many steps.
CANCELLED_SIGMAS = 3  # A gradient within this many σ of float64 arithmetic throughout is exactly 0.

# Effort. These trade time for memory or for a steadier σ, and were set with benchmarks/speed.py.
QUICK_BUDGET = 2**26  # Elements written in all runs together, up to which a problem is small.
QUICK_RUNS, THOROUGH_RUNS = (2, QUICK_BUDGET), (8, 2**28)  # The fewest runs, and their budget.
MAX_FLOAT32_INPUT = 2.0**30  # Its fourth power still fits float32.
BLOCKS_IN_TILE = 4  # The size of a tile's largest array over all its runs, in blocks.
LARGEST_STORED = 2**27  # Elements over all runs. A larger array is computed again when needed.
MIN_TILED_STEP = 2**13  # Elements that the average step of a tile should still write.
# What NumPy takes for a step and for an element of one run, and what XLA takes to compile a step.
STEP_SECONDS, ELEMENT_SECONDS, COMPILE_SECONDS = 1.5e-4, 4e-9, 0.015
MIN_COMPILED_PART = 2**20  # Elements in all, up to which NumPy runs a stage of such a program.
MAX_COMPILED_STEPS = 300  # A longer program is compiled in parts.
COMPILED_PROGRAMS = 256
