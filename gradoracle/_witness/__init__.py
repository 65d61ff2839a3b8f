"""Finite differences as a second witness, where the chain rule does not give the slope.

Start with `witness.Witness`, which decides when to ask. `lines` makes a function of one number for
each derivative, `slopes` differentiates that, and `targets` turns the slopes into a `Target`.
"""
