"""Train a small transformer with tensor parallelism, data parallelism and accumulation.

    torchrun --standalone --nproc-per-node 4 parallel_training.py [FAULT ...]

`check_step` holds each step's gradients to those of one plain model on the whole batch. Each
fault that is named is planted in a run of its own.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional as F

import gradoracle

FAULTS = ["none", "sum-over-ranks", "no-data-reduce", "no-tensor-reduce", "reduce-twice", "hook"]
FAULTS += ["mean-of-means", "cut-graph", "no-zero-grad", "loss-scale", "drifted-replica"]
WIDTH, HEAD, WORDS, MICRO_BATCHES = 32, 8, 50, 2
SPLIT_AXES = {"qkv.weight": 0, "out.weight": 1, "up.weight": 0, "down.weight": 1}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (-1, 3, HEAD)).permute(3, 0, 2, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention = nn.RMSNorm(WIDTH), Attention()
        self.norm2, self.mlp = nn.RMSNorm(WIDTH), MLP()

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.layers = nn.Sequential(Layer(), Layer())

    def forward(self, tokens, labels, reduction="mean"):
        logits = self.head(self.layers(self.embed(tokens)))
        return F.cross_entropy(logits.mT, labels, reduction=reduction)


def summed(x, group):
    x = x.clone()
    dist.all_reduce(x, group=group)
    return x


class Reduce(torch.autograd.Function):
    """Sums over the tensor-parallel ranks in the forward pass, in the backward pass, or in both."""

    @staticmethod
    def forward(ctx, x, group, passes):
        ctx.group, ctx.passes = group, passes
        return summed(x, group) if "forward" in passes else x.clone()

    @staticmethod
    def backward(ctx, grad):
        return summed(grad, ctx.group) if "backward" in ctx.passes else grad, None, None


def split_axis(name):
    return SPLIT_AXES.get(".".join(name.split(".")[-2:]))


def split(model, group, fault):
    """Leave this rank its share of the heads and of the hidden units."""
    for name, weight in model.named_parameters():
        if (axis := split_axis(name)) is not None:
            weight.data = weight.data.chunk(group.size(), axis)[group.rank()].clone()
    for name, module in model.named_modules():
        if isinstance(module, Attention | MLP):
            before, after = ["backward"], ["forward"]
            if (fault, name) == ("no-tensor-reduce", "layers.1.mlp"):
                before = []
            if (fault, name) == ("reduce-twice", "layers.1.attention"):
                after = ["forward", "backward"]
            module.register_forward_pre_hook(lambda _, x, on=before: Reduce.apply(*x, group, on))
            module.register_forward_hook(lambda _, x, y, on=after: Reduce.apply(y, group, on))


def step(model, tokens, labels, group, fault):
    """Leave in each `.grad` the gradient of the mean loss over all labels of the whole batch."""
    if fault != "no-zero-grad":
        model.zero_grad()
    own = (x.chunk(group.size())[group.rank()].chunk(MICRO_BATCHES) for x in (tokens, labels))
    for part in zip(*own):
        loss = model(*part, reduction="sum") * group.size() / (labels >= 0).sum()
        if fault == "mean-of-means":
            loss = model(*part) / MICRO_BATCHES
        (1024 * loss if fault == "loss-scale" else loss).backward()
    for weight in model.parameters():
        if weight.grad is not None and fault != "no-data-reduce":
            weight.grad = summed(weight.grad, group)
            weight.grad /= 1 if fault == "sum-over-ranks" else group.size()


def train(mesh, fault):
    data, tensor = mesh.get_group("data"), mesh.get_group("tensor")
    torch.manual_seed(0)
    split(model := Transformer(), tensor, fault)
    if fault == "hook":
        model.layers[0].mlp.up.weight.register_hook(lambda grad: grad / MICRO_BATCHES)
    if fault == "cut-graph":
        model.embed.register_forward_hook(lambda _, x, y: y.detach())
    if fault == "drifted-replica":
        model.layers[1].norm2.weight.data += 0.1 * data.rank()
    tokens, labels = torch.randint(WORDS, (2, 8, 16))
    labels[torch.arange(16) >= 16 - 2 * torch.arange(8)[:, None]] = -100  # Padding.

    def gather(name, shard):
        if (axis := split_axis(name)) is None:
            return shard
        shards = [torch.empty_like(shard) for _ in range(tensor.size())]
        dist.all_gather(shards, shard, group=tensor)
        return torch.cat(shards, axis)

    def loss(plain):
        return plain(tokens, labels)

    optimizer, plain = torch.optim.AdamW(model.parameters()), Transformer()
    for _ in range(3):
        step(model, tokens, labels, data, fault)
        report = gradoracle.check_step(model, loss, reference=plain, gather=gather)
        optimizer.step()
    return report


def main():
    if unknown := set(sys.argv[1:]) - set(FAULTS):
        sys.exit(f"unknown fault {unknown.pop()}; choose from {', '.join(FAULTS)}")
    dist.init_process_group("gloo")
    shape = dist.get_world_size() // 2, 2
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
    for fault in sys.argv[1:] or ["none"]:
        try:
            report = train(mesh, fault)
        except gradoracle.GradientError as error:  # Every rank gets it, so none is left waiting.
            report = error.report
        if dist.get_rank() == 0:
            print(f"== {fault}\n{report}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
