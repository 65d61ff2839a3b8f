"""Compare a candidate's results with the oracle's answers, and write the report.

The way in is `judge.judge`. Nothing here needs JAX or a framework.
"""
