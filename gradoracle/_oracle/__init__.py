"""The oracle: compute a case's reference derivatives in float64, and σ for each element.

The way in is `answer.oracle`. A `problem.Problem` pairs a case with the program of its derivatives.
`passes` runs that program, `subgradients` finds the valid answers on kinks, and `targets` decides
which elements can be checked. The thresholds are in `constants`.
"""
