"""The numbers that trade time for memory or for a steadier σ. `benchmarks.speed` has set them."""

QUICK_BUDGET = 2**26  # Elements written in all runs together, up to which a problem is small.
QUICK_RUNS, THOROUGH_RUNS = (2, QUICK_BUDGET), (8, 2**28)  # The fewest runs, and their budget.
MAX_FLOAT32_INPUT = 2.0**30  # Its fourth power still fits float32.
MAX_RESCALE = 4  # Targets are rescaled by at most this. Drawn cotangents need 1.25 / 0.5 = 2.5.
BLOCKS_IN_TILE = 4  # The size of a tile's largest array over all its runs, in blocks.
LARGEST_STORED = 2**27  # Elements over all runs. A larger array is computed again when needed.
MIN_TILED_STEP = 2**13  # Elements that the average step of a tile should still write.
# What NumPy takes for a step and for an element of one run, and what XLA takes to compile a step.
STEP_SECONDS, ELEMENT_SECONDS, COMPILE_SECONDS = 1.5e-4, 4e-9, 0.015
MIN_COMPILED_PART = 2**20  # Elements in all, up to which NumPy runs a stage of such a program.
MAX_COMPILED_STEPS = 300  # A longer program is compiled in parts.
COMPILED_PROGRAMS = 256
