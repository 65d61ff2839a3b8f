"""The flow of one check, from a case to its report. Start with `check.decide`.

Nothing here needs JAX, so stored answers are checked without it.
"""
