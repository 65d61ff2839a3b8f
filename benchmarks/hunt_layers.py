"""The PyTorch layers that `benchmarks.hunt` tries. Each takes a batch of images `x`.

The names of the other arguments say their shapes: `y` is like `x`, `c` has one number for each
channel, and `k` is a 3 × 3 kernel.
"""

import torch
import torch.nn.functional as F


def shapes_of(image):
    channels = image[1]
    return {"x": image, "y": image, "c": (channels,), "k": (channels, channels, 3, 3)}


def batch_norm(x, c):
    return F.batch_norm(x, None, None, c, training=True)


def frozen_norm(x, c):
    return F.batch_norm(x, torch.zeros_like(c), torch.ones_like(c), c)


def volume(x):
    return x[:, :, None]


def resize(x, mode, **options):
    return F.interpolate(x, (3, 7), mode=mode, **options)


def attention(x, y, **options):
    return F.scaled_dot_product_attention(x, y, y.flip(-1), **options)


def recurrent_step(x, y):
    gate, update = torch.cat([x, y], 1).chunk(2, 1)
    return gate.sigmoid() * y + (1 - gate.sigmoid()) * update.tanh()


def written_slice(x, y):
    total = x * y
    total[:, 1:].mul_(y[:, :-1])
    return total.transpose(1, 2).sin()


LAYERS = {
    "instance_norm": lambda x: F.instance_norm(x),
    "instance_norm_affine": lambda x, c: F.instance_norm(x, weight=c),
    "instance_norm_rows": lambda x: F.instance_norm(x.flatten(1)[:, None, None]).squeeze(),
    "batch_norm": batch_norm,
    "batch_norm_1d": lambda x, c: batch_norm(x.flatten(2), c),
    "batch_norm_rows": lambda x, c: batch_norm(x.movedim(1, 3).flatten(0, 2), c),
    "batch_norm_3d": lambda x, c: batch_norm(volume(x), c),
    "batch_norm_eval": frozen_norm,
    "group_norm": lambda x, c: F.group_norm(x, 2, c, c),
    "group_norm_plain": lambda x: F.group_norm(x, 1),
    "group_norm_3d": lambda x, c: F.group_norm(volume(x), 2, c),
    "layer_norm": lambda x, y: F.layer_norm(x, x.shape[1:], y[0], y[-1]),
    "rms_norm": lambda x, y: F.rms_norm(x, x.shape[1:], y[0], 1e-5),
    "weight_norm": lambda x, y: torch._weight_norm(x, y[:, :1, :1, :1], 0),
    "weight_norm_last": lambda x, y: torch._weight_norm(x, y[:1, :1, :1], 3),
    "local_response_norm": lambda x: F.local_response_norm(x, 2),
    "conv": lambda x, k, c: F.conv2d(x, k, c, padding=1),
    "conv_pointwise": lambda x, k: F.conv2d(x, k[:, :, :1, :1], stride=2),
    "conv_depthwise": lambda x, k: F.conv2d(x, k[:, :1], padding=1, groups=len(k)),
    "conv_dilated": lambda x, k: F.conv2d(x, k, padding=2, dilation=2),
    "conv_transpose": lambda x, k, c: F.conv_transpose2d(x, k, c, stride=2),
    "conv_1d": lambda x, k: F.conv1d(x.flatten(2), k[:, :, 0], padding=1),
    "conv_3d": lambda x, k: F.conv3d(volume(x), volume(k), padding=(0, 1, 1)),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "max_pool_3d": lambda x: F.max_pool3d(volume(x), 3, 2, 1),
    "avg_pool": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "avg_pool_ceil": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x, (2, 3)),
    "adaptive_avg_pool_3d": lambda x: F.adaptive_avg_pool3d(volume(x), (1, 2, 3)),
    "adaptive_max_pool": lambda x: F.adaptive_max_pool2d(x, (2, 3)),
    "adaptive_max_pool_3d": lambda x: F.adaptive_max_pool3d(volume(x), (1, 2, 3)),
    "nearest": lambda x: resize(x, "nearest-exact"),
    "nearest_by_factor": lambda x: F.interpolate(x, scale_factor=1.3),
    "bilinear": lambda x: resize(x, "bilinear"),
    "bilinear_by_factor": lambda x: F.interpolate(x, scale_factor=1.1, mode="bilinear"),
    "bicubic": lambda x: resize(x, "bicubic", antialias=True),
    "pad_reflect": lambda x: F.pad(x, (x.shape[3] // 2, 0, 0, x.shape[2] // 2), "reflect"),
    "pad_replicate": lambda x: F.pad(x, (1, 2, 2, 1), "replicate"),
    "pad_circular": lambda x: F.pad(x, (1, 1, 1, 0), "circular"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "unfold": lambda x: F.unfold(x, 2, padding=1),
    "windows": lambda x: x.flatten(1).unfold(1, 3, 2).square(),
    "grid_sample": lambda x, y: F.grid_sample(x, y[:, :2].movedim(1, 3), align_corners=False),
    "prelu": lambda x, c: F.prelu(x, c),
    "glu": lambda x: F.glu(x, 1),
    "gelu": lambda x: F.gelu(x),
    "hardswish": lambda x: F.hardswish(x),
    "log_sigmoid": lambda x: F.logsigmoid(x),
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "cumprod": lambda x: x.cumprod(1),
    "cdist": lambda x, y: torch.cdist(x, y),
    "rfft": lambda x: torch.fft.rfft2(x).real,
    "soft_cross_entropy": lambda x, y: F.cross_entropy(x, y.softmax(1), reduction="none"),
    "cross_entropy": lambda x, y: F.cross_entropy(x, y.argmax(1), reduction="none"),
    "attention": lambda x, y: attention(x, y),
    "attention_causal": lambda x, y: attention(x, y, is_causal=True),
    "attention_grouped": lambda x, y: attention(x, y[:, :2], enable_gqa=True),
    "conv_norm_tokens": lambda x, k, c: batch_norm(F.conv2d(x, k, padding=1), c).flatten(2).mT,
    "norm_silu_pool": lambda x, c: F.silu(F.group_norm(x, 2, c)).mean((2, 3)),
    "instance_norm_linear": lambda x, k: F.instance_norm(x).movedim(1, 3) @ k[:, :, 0, 0],
    "squeeze_excite": lambda x, k: x * F.conv2d(x.mean((2, 3), True), k, padding=1).sigmoid(),
    "slice_scatter": lambda x, y: x.slice_scatter(y[:, :2], 1, 1, 3).sum(),
    "diagonal_scatter": lambda x, y: x.diagonal_scatter(y.diagonal(0, 1, 3), 0, 1, 3).sum(),
    "scatter_max": lambda x, y: x.scatter_reduce(1, y.argsort(1) // 2, y, "amax"),
    "sorted_gate": lambda x, y: y.gather(1, x.topk(2, 1).indices) * x.topk(2, 1).values.softmax(1),
    "shifted_windows": lambda x, y: (x.roll((1, -2), (2, 3)) * y).repeat_interleave(2, 1),
    "recurrent_step": recurrent_step,
    "written_slice": written_slice,
}
