"""Check every module of a PyTorch model during one training step.

Each step of the autograd graph belongs to the innermost module call that made it. `hooks` records
the calls, and `graph` reads the gradients on the edges of each call's steps. `replay` turns a call
into a function with its children cut out, and `check` judges the gradients against that function.
Only `results` may be imported without PyTorch.
"""
