"""Compare a candidate's results with the oracle's answers. This never runs the candidate.

The way in is `judge.judge`. `summary` reduces an array's errors to a few numbers where it lies,
`limits` says what rounding can explain, and `coverage` whether enough was checked for a pass.
"""
