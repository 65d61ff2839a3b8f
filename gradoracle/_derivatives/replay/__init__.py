"""Make a plain float64 function of a JAX program that the oracle cannot take as it is.

`specialize` traces the program in its real dtypes. `retrace` reads that trace as ordinary steps on
one device, with `shards` for `shard_map`. `paths` fixes its loops to what the real run did, and
`solver` runs it for finite differences if those loops stop on a tolerance.
"""

from gradoracle._derivatives.replay.specialize import CONCRETE, needs_replay, specialize

__all__ = ["CONCRETE", "needs_replay", "specialize"]
