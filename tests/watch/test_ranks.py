"""Both checks in a process group. Each function here runs on every rank, and asserts there."""

import copy
import functools
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import parallel as tp
from torch.nn.parallel import DistributedDataParallel

import gradoracle
from tests.watch.group import Group
from tests.watch.models import Apply, Scaled

pytestmark = pytest.mark.slow
GROUPS = [pytest.param(("gloo", size), id=f"gloo-{size}") for size in (2, 4)]
GROUPS += [pytest.param(("nccl", n), id=f"nccl-{n}", marks=pytest.mark.gpu) for n in (2, 4)]


@pytest.fixture(scope="module", params=GROUPS)
def group(request):
    backend, size = request.param
    if backend == "nccl" and torch.cuda.device_count() < size:
        pytest.skip(f"needs {size} CUDA devices")
    yield (started := Group(backend, size))
    started.close()


def on_every_rank(function):
    """Make a test of a function, whose result must be the same on all ranks."""

    def test(group):
        results = group.run(_call, function.__name__)
        assert results == results[:1] * group.size

    test.on_one_rank = function
    return test


def _call(name):
    return globals()[name].on_one_rank()


def build(factor=1):
    torch.manual_seed(0)
    middle = Apply(lambda _, x: Scaled.apply(x, factor).sin())
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 16), middle, nn.Linear(16, 8, bias=False))


def batch(part=0, parts=1):
    numbers = torch.randn(16, 8, generator=torch.Generator().manual_seed(1), device="cpu")
    return numbers.to(torch.get_default_device()).chunk(parts)[part]


def own_batch():
    return batch(dist.get_rank(), dist.get_world_size())


def loss(model, x=None):
    return model(batch() if x is None else x).float().square().mean()


@functools.cache
def mesh(*shape):
    names = ("data", "tensor")[-len(shape) :] if shape else None
    kind = torch.get_default_device().type
    return init_device_mesh(kind, shape or (dist.get_world_size(),), mesh_dim_names=names)


def watched(model, x=None, **options):
    with gradoracle.watch(model, **options) as run:
        loss(model, x).backward()
    return run


def checked(model, **options):
    return gradoracle.check_step(
        model, loss, raise_exception=False, **{"reference": build(), **options}
    )


def assert_both(run, report, factor):
    """The planted factor, if any, is found by both checks."""
    assert (run.failures, run.unchecked) == ([] if factor == 1 else ["2"], {}), str(run)
    assert report.ok if factor == 1 else "wrong from 1 back" in report.notes[0], str(report)
    return str(report)


def summed(x):
    dist.all_reduce(x := x.clone())
    return x


@on_every_rank
def test_distributed_data_parallel_with_accumulation():
    for factor in 1, 1.5:
        model = DistributedDataParallel(build(factor))
        with gradoracle.watch(model) as run:
            for k, part in enumerate(own_batch().chunk(2)):
                with nullcontext() if k else model.no_sync():
                    (loss(model, part) / 2).backward()
        text = assert_both(run, checked(model, reference=None), factor)
    return text


@on_every_rank
def test_a_step_that_ends_under_no_sync():
    model = DistributedDataParallel(build())
    with model.no_sync():
        run = watched(model, own_batch())
    report = checked(model)
    assert run.ok and report.verdict == "wrong"
    assert "replica differs between ranks: 3.weight" in report.notes[0]
    return str(report)


@on_every_rank
def test_unused_parameters_and_a_compiled_wrapper():
    plain = Apply(lambda self, x: self.used(x), used=build(), unused=nn.Linear(2, 2))
    model = DistributedDataParallel(copy.deepcopy(plain), find_unused_parameters=True)
    run = watched(model, own_batch())
    assert run.ok and checked(model, reference=plain).ok, str(run)
    model = torch.compile(DistributedDataParallel(build()), backend="aot_eager")
    run = watched(model, own_batch())
    assert run.ok and checked(model).ok, str(run)


@on_every_rank
def test_a_sum_in_place_of_the_mean():
    def hook(state, bucket):
        bucket.buffer().mul_(dist.get_world_size())
        return allreduce_hook(None, bucket)

    model = DistributedDataParallel(build())
    model.register_comm_hook(None, hook)
    run, report = watched(model, own_batch()), checked(model)
    assert not run.failures and "check_step" in run.unchecked["0"]
    size = dist.get_world_size()
    assert (
        report.notes[0] == f"every gradient is {size} times too large, which is the number of ranks"
    )


@on_every_rank
def test_one_rank_may_watch_alone():
    model = DistributedDataParallel(build())
    if dist.get_rank():
        loss(model, own_batch()).backward()
    else:
        run = watched(model, own_batch())
        assert not run.failures and "not watching" in run.unchecked["0"] and run.reports["2"].ok
    assert checked(model).ok


@on_every_rank
def test_every_rank_gets_the_worst_report():
    model = build(1.5 if dist.get_rank() == 1 else 1)
    loss(model).backward()
    with pytest.raises(gradoracle.GradientError, match="all pass but 1") as raised:
        gradoracle.check_step(model, loss)
    return raised.value.report.to_dict()


@on_every_rank
def test_replicas_that_have_drifted_apart():
    model = build()
    model[1].bias.data += 0.01 * dist.get_rank()
    loss(model, own_batch()).backward()
    for parameter in model.parameters():
        parameter.grad = summed(parameter.grad) / dist.get_world_size()
    assert checked(model).notes[0].endswith("differs between ranks: 1.bias")


def sharded(model, on, **options):
    for part in model[1], model[3], model:
        fully_shard(part, mesh=on, **options)
    return model


@on_every_rank
def test_fsdp():
    for factor in 1, 1.5:
        model = sharded(build(factor), mesh())
        run = watched(model, own_batch())
        with torch.no_grad():  # This leaves the root's parameters gathered.
            model(own_batch())
        assert_both(run, checked(model), factor)
        text = assert_both(run, checked(model, reference=None), factor)
    return text


@on_every_rank
def test_fsdp_keeps_its_bits_over_two_steps_and_is_held_to_a_reference():
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(2):
            optimizer.zero_grad()
            loss(model, own_batch()).backward()
            optimizer.step()
        return [parameter.full_tensor() for parameter in model.parameters()]

    for reference in None, build():
        with gradoracle.watch(model := sharded(build(), mesh()), reference=reference) as run:
            got = train(model)
        assert run.ok, str(run)
        assert all(map(torch.equal, got, train(sharded(build(), mesh()))))


@on_every_rank
def test_fsdp_with_mixed_precision_checkpoints_and_accumulation():
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for factor in 1, 1.5:
        model = build(factor)
        model[1] = checkpoint_wrapper(model[1])
        sharded(model, mesh(), mp_policy=policy)
        with gradoracle.watch(model) as run:
            for k, part in enumerate(own_batch().chunk(2)):
                model.set_requires_gradient_sync(k == 1)
                (loss(model, part) / 2).backward()
        assert_both(run, checked(model), factor)


@on_every_rank
def test_fsdp_that_divides_by_the_wrong_number():
    model = fully_shard(build(), mesh=mesh())
    model.set_all_reduce_hook(lambda gradients: gradients.mul_(3))
    run = watched(model, own_batch())
    assert not run.ok and "3 times too large" in checked(model).notes[0]


@on_every_rank
def test_tensor_parallelism_inside_fsdp():
    grid = mesh(dist.get_world_size() // 2, 2)
    x = batch(grid["data"].get_local_rank(), grid["data"].size())
    for factor in 1, 1.5:
        plan = {"1": tp.ColwiseParallel(), "3": tp.RowwiseParallel()}
        model = sharded(tp.parallelize_module(build(factor), grid["tensor"], plan), grid["data"])
        run = watched(model, x)
        assert_both(run, checked(model), factor)
        assert_both(run, checked(model, reference=None), factor)


@on_every_rank
def test_sequence_parallelism_and_a_split_vocabulary():
    def model():
        torch.manual_seed(0)
        layers = nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.Linear(8, 12)
        return nn.Sequential(nn.Embedding(12, 8), nn.LayerNorm(8), *layers)

    plan = {
        "0": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": tp.SequenceParallel(),
        "2": tp.ColwiseParallel(input_layouts=Shard(1)),
        "4": tp.RowwiseParallel(),
        "5": tp.ColwiseParallel(use_local_output=False),
    }
    parallel, tokens = (
        tp.parallelize_module(model(), mesh(), plan),
        torch.arange(16).view(2, 8) % 12,
    )

    def loss(model):
        return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    with gradoracle.watch(parallel) as run, tp.loss_parallel():
        loss(parallel).backward()
    assert run.ok, str(run)
    assert gradoracle.check_step(parallel, loss, reference=model()).ok


@on_every_rank
def test_a_replicated_weight_whose_gradient_is_only_a_part():
    for placement in Partial(), Replicate():
        plain = nn.Sequential(build()[0])
        weight = nn.Parameter(distribute_tensor(plain[0].weight, mesh()))
        plain[0].bias = None
        local = lambda self, x: x @ self.weight.to_local(grad_placements=[placement]).T  # noqa: B023, E731
        model = nn.Sequential(Apply(local, weight=weight))
        run = watched(model, own_batch())
        report = checked(model, reference=plain, scale=dist.get_world_size())
        assert run.ok == report.ok == placement.is_partial(), f"{run}\n{report}"


class Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, reduces):
        ctx.reduces = reduces
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return summed(grad) if ctx.reduces else grad, None


class Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return summed(x)

    @staticmethod
    def backward(ctx, grad):
        return grad


AXES = {"1.weight": 0, "1.bias": 0, "3.weight": 1}


def by_hand(reduces):
    model = build()
    for name, axis in AXES.items():
        shard = model.get_parameter(name).chunk(dist.get_world_size(), axis)[dist.get_rank()]
        setattr(model[int(name[0])], name[2:], nn.Parameter(shard.detach().clone()))
    column, row = model[1], model[3]
    column.forward = lambda x: Enter.apply(x, reduces) @ column.weight.T + column.bias
    row.forward = lambda x: Leave.apply(x @ row.weight.T)
    return model


def gather(name, shard):
    if name not in AXES:
        return shard
    shards = [torch.empty_like(shard) for _ in range(dist.get_world_size())]
    dist.all_gather(shards, shard.contiguous())
    return torch.cat(shards, AXES[name])


@on_every_rank
def test_shards_made_by_hand():
    run = watched(model := by_hand(reduces=True))
    assert not run.failures and list(run.unchecked) == ["1", "3"], str(run)
    assert all("communicates" in text and "check_step" in text for text in run.unchecked.values())
    assert checked(model, gather=gather).ok
    with pytest.raises(ValueError, match="gather="):
        checked(model)
    with pytest.raises(ValueError, match=r"communicates.*reference="):
        checked(model, reference=None)
    model = by_hand(reduces=False)
    assert not watched(model).ok
    report = checked(model, gather=gather)
    assert "replica differs between ranks: 0.weight, 0.bias" in report.notes[0]
    assert "wrong from 0 back" in report.notes[1]


@on_every_rank
def test_a_backward_that_sends_to_a_neighbour_is_not_blamed():
    class Exchange(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            other, peer = torch.empty_like(grad), dist.get_rank() ^ 1
            steps = [
                dist.P2POp(dist.isend, grad.contiguous(), peer),
                dist.P2POp(dist.irecv, other, peer),
            ]
            for request in dist.batch_isend_irecv(steps):
                request.wait()
            return grad + other

    model = build()
    model[2].function = lambda _, x: Exchange.apply(x)
    run = watched(model, own_batch())
    assert not run.failures and list(run.unchecked) == ["2"], str(run)


@on_every_rank
def test_pipeline_stages_with_a_tied_weight():
    def whole():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(size)))
        model[-1][0].weight = model[0][0].weight
        return model

    rank, size = dist.get_rank(), dist.get_world_size()
    stage, x = nn.ModuleDict({str(rank): whole()[rank]}), batch().clone()
    if rank:
        dist.recv(x, rank - 1)
    y = stage[str(rank)](x.requires_grad_())
    if rank == size - 1:
        y.square().mean().backward()
    else:
        dist.send(y.detach(), rank + 1)
        dist.recv(cotangent := torch.empty_like(y), rank + 1)
        y.backward(cotangent)
    if rank:
        dist.send(x.grad, rank - 1)
    report = checked(stage, reference=whole())
    assert [found.name for found in report.findings] == ["0.0.weight", f"{size - 1}.0.weight"]
    weight, is_end = stage[str(rank)][0].weight, rank in (0, size - 1)
    total = summed(weight.grad * is_end)
    weight.grad = total if is_end else weight.grad
    report = checked(stage, reference=whole())
    assert report.ok and len(report.checks) == 2 * size, str(report)
    return str(report)


@on_every_rank
def test_no_rank_hangs_when_one_raises():
    def failing(function):
        def call(*arguments):
            if dist.get_rank() == 1 and arguments[0] != "0.weight":
                raise KeyError("only here")
            return function(*arguments)

        return call

    loss(model := by_hand(reduces=True)).backward()
    options = {"loss": loss, "reference": build(), "gather": gather}
    other = nn.Linear(8, 8) if dist.get_rank() == 1 else build()
    for change, error in [
        ({"loss": failing(loss)}, KeyError),
        ({"gather": failing(gather)}, KeyError),
        ({"reference": other}, ValueError),
        ({"scale": 0 if dist.get_rank() == 1 else 1}, ValueError),
    ]:
        words = "" if dist.get_rank() == 1 else f"rank 1, with {error.__name__}"
        with pytest.raises(error if dist.get_rank() == 1 else RuntimeError) as raised:
            gradoracle.check_step(model, **options | change)
        assert words in str(raised.value)
    assert gradoracle.check_step(model, **options).ok
