"""A small transformer, and ways to plant a fault in any of its modules."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Scaled(torch.autograd.Function):
    """The identity, with a backward pass that is too large by a factor."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


def plant(module, factor=1.05):
    """Scale the gradient of a module's first argument, and nothing else."""
    forward = module.forward
    module.forward = lambda x, *rest: forward(Scaled.apply(x, factor), *rest)


class Apply(nn.Module):
    """A module that calls a function with itself and its arguments."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.function(self, *args)


class Norm(nn.LayerNorm):
    """PyTorch's own 16-bit kernel for the CPU sums in 16 bits, so it is no sound model's."""

    def forward(self, x):
        weight, bias = self.weight.float(), self.bias.float()
        return F.layer_norm(x.float(), weight.shape, weight, bias).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.attention = Norm(width), Attention(width)
        self.norm2 = Norm(width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    """A language model with tied weights, which returns its loss."""

    def __init__(self, layers=1, width=32, reentrant=None):
        super().__init__()
        self.embed, self.reentrant = nn.Embedding(width, width), reentrant
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Linear(width, width, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.2)

    def forward(self, tokens):
        x = self.embed(tokens[:, :-1])
        for block in self.blocks:
            plain = self.reentrant is None
            x = block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return F.cross_entropy(self.head(x).float().flatten(0, 1), tokens[:, 1:].flatten())


def transformer(seed=0, dtype=torch.float32, **options):
    """A model and a batch for it."""
    torch.manual_seed(seed)
    return Transformer(**options).to(dtype), torch.randint(32, (2, 17))
