"""Draw docs/bound.svg: the bound of SiLU's gradient in bfloat16, and the errors of two kernels."""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from safetensors.torch import load_file

import gradoracle

x = torch.linspace(-12, 4, 257).bfloat16()
with tempfile.TemporaryDirectory() as folder:
    file = Path(folder, "silu.safetensors")
    gradoracle.fixtures.write(file, "silu", [x], cotangents=[[torch.ones_like(x)]])
    stored = load_file(file)
exact, bound = stored["grad.1.input.0.expected"], stored["grad.1.input.0.bound"]
correct = x.sigmoid() * (1 + x * (1 - x.sigmoid()))
faulty = correct * (x > -7)

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "bound", "font.size": 10})
figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
at = x.float()
axes.fill_between(at, 1e-8, bound, color="#dbe9f6", label="The bound")
axes.plot(at, 1e-2 + 1e-2 * exact.abs(), "--", color="#555", label="atol = rtol = 1e-2")
axes.plot(at, (correct - exact).abs(), ".", color="#1f6fb2", ms=4, label="A correct kernel")
cut = faulty != correct
errors = (faulty - exact).abs()[cut]
axes.plot(at[cut], errors, "x", color="#c0392b", ms=3, label="A kernel that gives 0 below −7")
axes.set(yscale="log", xlim=(-12, 4), ylim=(1e-8, 1), xlabel="x", ylabel="Error of the gradient")
axes.legend(loc="lower right", framealpha=1)
figure.savefig(Path(__file__).parents[1] / "bound.svg", metadata={"Date": None, "Creator": None})
