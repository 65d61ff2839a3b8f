"""The JAX settings under which the oracle traces and runs, whatever the caller has chosen."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import jax

from gradoracle._graph import jax_compat
from gradoracle.adapters.jax import find_device, host

_OFF = """
    check_static_indices check_tracer_leaks debug_infs debug_key_reuse debug_nans disable_jit
    eager_constant_folding enable_checks no_execution no_tracing softmax_custom_jvp
    custom_jvp3 custom_vjp3 remat3 scan3 accurate_logistic tanh_sech_jvp
"""
_SETTINGS = {
    **dict.fromkeys(_OFF.split(), False),
    **{f"error_checking_behavior_{kind}": "ignore" for kind in ("divide", "nan", "oob")},
    **dict.fromkeys(("allow_f16_reductions", "use_direct_linearize"), True),
    "default_matmul_precision": None,
    "legacy_prng_key": "allow",
    "numpy_dtype_promotion": "standard",
    "numpy_rank_promotion": "allow",
    "transfer_guard_device_to_device": "allow",
    "transfer_guard_device_to_host": "allow",
    "transfer_guard_host_to_device": "allow",
}
"""The settings that choose a random generator are not among these: the candidate shares them."""


@contextmanager
def own_settings(*, x64: bool = True) -> Iterator[None]:
    """Give JAX 64-bit types, one CPU and no debugging checks, in this thread and for this block.

    A new thread does not inherit the settings. Never run a candidate under them.
    """
    with ExitStack() as stack:
        if not jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(jax.set_mesh(None))
        device = "cpu" if host() == "cpu" else find_device("cpu")
        for name, value in (*_SETTINGS.items(), ("enable_x64", x64), ("default_device", device)):
            if (setting := jax_compat.setting(name)) is not None and setting.value != value:
                stack.enter_context(setting(value))
        yield
