"""Taylor mode: high derivatives of an elementwise function, at a cost polynomial in the order.

The way in is `values`. The derivatives become one program of sums and products, which the error
interpreter runs like any other, so results mean the same as from nested VJPs ("nested mode").
`formula` reads the function, `graph` and `series` differentiate it, and `tape` holds the result.
"""

from gradoracle._oracle.taylor.run import values
from gradoracle._oracle.taylor.tape import Declined

__all__ = ["Declined", "values"]
