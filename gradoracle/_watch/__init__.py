"""Check a training step of a PyTorch model: module by module for `watch`, or whole for `step`.

In `watch`, `forward` gives each node of the autograd graph to the innermost module call that made
it. `backward` follows each pass through that graph, and has `check` judge each call on the
gradients at its edges. `grads` accounts for what then reaches each `.grad`.

`step` is `check_step`, and `story` puts its findings into words. Both checks end in `judge`.
Only `results` and `judged` may be imported without PyTorch.
"""
