"""Check every module of a PyTorch model during one training step.

Each step of the autograd graph belongs to the innermost module call that made it. `hooks` records
the calls, and `graph` reads the gradients on the edges of each call's steps. `replay` turns a call
into a function with its children cut out, `check` chooses its inputs and outputs, and `judge`
holds the gradients to it. Only `results` may be imported without PyTorch.
"""
