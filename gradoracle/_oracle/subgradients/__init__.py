"""Find the set of valid gradients at a kink (relu at 0), a tie (max of equals) or a jump (floor).

A branch is open if its operands are equal, or so close that rounding could decide it either way.
`sampling.survey` reruns the program with the open branches taken each way, and `ranges.open_kinks`
then turns those samples into ranges and `Ties`.
"""
