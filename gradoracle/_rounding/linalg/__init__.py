"""Error rules for linear algebra and Fourier transforms, whose bounds are normwise."""
