"""Taylor mode: high derivatives of an elementwise function, at a cost polynomial in the order.

The derivatives become one flat program of sums and products, which the walk runs like any other.
So rounding bounds, structural zeros and kinks mean what they mean in nested mode.
"""

from gradoracle._oracle.taylor.run import values
from gradoracle._oracle.taylor.tape import Declined

__all__ = ["Declined", "values"]
