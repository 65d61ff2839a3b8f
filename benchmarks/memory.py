"""This process's peak memory on the CPU or on CUDA."""

import jax
import torch

from gradoracle._bench import memory as host


def peak(device: str) -> int:
    """The most bytes in use. On CUDA it is an upper bound: the peaks of PyTorch and JAX, added."""
    if device == "cpu":
        return host.peak()
    statistics = jax.devices("cuda")[0].memory_stats() or {}
    return torch.cuda.max_memory_allocated() + statistics.get("peak_bytes_in_use", 0)


def restart_peak(device: str) -> int:
    """Reset the peak to the current usage, and return it. JAX's part on CUDA cannot be reset."""
    if device == "cpu":
        return host.restart_peak()
    torch.cuda.reset_peak_memory_stats()
    return peak(device)
