"""The public functions, and the checking of their arguments.

Start with `compare.compare`. It calls `call.prepare`, and then `candidate.try_candidate`.
"""
