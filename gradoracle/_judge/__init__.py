"""Compare a candidate's results with the reference values, and write the report.

The way in is `judge.judge`. Every threshold is in `limits`. Nothing here needs JAX or a framework.
"""
