"""Turn a jaxpr, JAX's record of a traced function, into a plain list of steps, and run the steps.

The way in is `program.flatten`. `patterns` recognises functions such as softplus among the steps.
`host` and `matrices` evaluate steps in NumPy. Only `jax_compat` knows JAX's internals.
"""
