"""The bench: time the oracle and each framework's nested autodiff, for `gradoracle bench`.

The way in is `run.run`. It yields one `Row` per derivative and framework, each timed in a new
process.
"""
