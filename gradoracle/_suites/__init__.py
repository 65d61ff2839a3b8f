"""`pytest --gradoracle`: check the calls that a suite makes of PyTorch's and JAX's checkers.

`redirect` catches each call, `calls` checks it, and `summary` lists the outcomes. Nothing here
imports a framework before the suite does, since a suite may first set environment variables.
"""
