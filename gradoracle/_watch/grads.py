"""`Grads`: see that each `.grad` ends up with what the judged nodes have sent to its leaf."""

from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from gradoracle._watch import models, ranks
from gradoracle._watch.results import Unchecked
from gradoracle._watch.sums import Sum


class Account(NamedTuple):
    """One `.grad` during one backward pass."""

    holder: Any
    """The tensor that has the `.grad`. Under FSDP, the graph's leaf is a gathered copy of it."""
    before: Sum
    version: int


class Grads:
    """The accounts of the current pass, by the id of each holder."""

    def __init__(self, model: Any) -> None:
        self.accounts: dict[int, Account] = {}
        self.sent: dict[int, Sum] = {}
        self.replicated: dict[int, Any] = {}
        """The DistributedDataParallel that each parameter belongs to."""
        self.sharded = {id(x.sharded_param): (g, x) for g, x in models.sharded_parameters(model)}
        for module in model.modules():
            self.meet(module)

    def meet(self, module: Any) -> None:
        """Learn whether a module averages its gradients over the ranks."""
        if isinstance(module, DistributedDataParallel):
            self.replicated.update(dict.fromkeys(map(id, module.parameters()), module))

    def open(self, holder: Any) -> None:
        """Note a `.grad` before a pass reaches it."""
        if id(holder) in self.accounts:
            return
        self.accounts[id(holder)] = Account(holder, Sum.of(holder.grad), holder._version)
        if id(holder) in self.sharded and id(holder) not in self.sent:
            gathered = getattr(self.sharded[id(holder)][1], "_unsharded_param", holder)
            self.sent[id(holder)] = Sum.of(None if gathered is holder else gathered.grad)

    def add(self, holder: Any, sent: Sum) -> None:
        self.sent[id(holder)] = self.sent.get(id(holder), Sum()).plus(sent)

    def synchronized(self) -> set[Any]:
        """The DistributedDataParallel modules that have averaged their gradients in this pass."""
        reached = {self.replicated[key] for key in self.sent.keys() & self.replicated.keys()}
        return {x for x in reached if x.require_forward_param_sync and not x._join_config.enable}

    def is_settled(self, account: Account, synchronized: set[Any]) -> bool:
        """Whether a `.grad` is right after a pass. All ranks communicate here, or none."""
        holder, before, version = account
        sent, got = self.sent.pop(id(holder), Sum()), Sum.of(holder.grad).value
        expected = before.plus(sent)
        if id(holder) in self.sharded and sent.value is not None:
            group, record = self.sharded[id(holder)]
            if not (group.reduce_grads and group.all_reduce_grads):
                self.sent[id(holder)] = sent  # FSDP keeps it until a later pass.
                return True
            groups = record.mesh_info.mesh.get_all_groups()
            ranks.require_all_watch(groups, have_met=True)
            for each in groups:
                sent = sent.mean_over(each)
            expected = before.plus(sent)
        elif self.replicated.get(id(holder)) in synchronized:
            group = self.replicated[id(holder)].process_group
            ranks.require_all_watch([group], have_met=True)
            expected = expected if expected.terms else Sum.of(torch.zeros_like(holder))
            expected = expected.mean_over(group)
        if expected.matches(got):
            return True
        if holder._version != version:
            raise Unchecked("an optimizer has used its gradient during the backward pass")
        return False
