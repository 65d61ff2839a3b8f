"""Check each `custom_vjp` and `custom_jvp` of a JAX function alone, for `check_rules`.

JAX differentiates the function once. `hooks` sees each rule as that happens, `taps` sends the
arrays of its calls to the host, and `check` judges them as `watch` judges a module's.
"""
