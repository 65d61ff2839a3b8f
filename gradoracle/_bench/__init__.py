"""Time the oracle and each framework's nested autodiff, a row in a process of its own."""
