"""Find the set of valid gradients where a function has a kink, a tie or a jump.

The ways in are `sampling.survey` and then `ranges.open_kinks`.
"""
