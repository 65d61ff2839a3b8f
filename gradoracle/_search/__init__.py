"""Search for the input that breaks a kernel. Start at `search.py`.

An input is made from a *recipe*, a tuple of small whole numbers: one for each free size, two for
each argument's values, and a seed. Lower numbers mean simpler inputs, so Hypothesis can steer and
shrink recipes without ever seeing an array. A *landmark* is a size at which kernels often break,
such as one above a power of two.
"""
