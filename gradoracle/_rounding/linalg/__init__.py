"""Error rules for linear algebra and Fourier transforms. Start with `backward_error`.

These bounds are normwise: they scale with the norm of the whole matrix, not with each element.
"""
