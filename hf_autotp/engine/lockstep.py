"""Stops replicas that take different paths through a model under ZeRO-3, before their gathers get mixed up or hang.

Each rank holds a part of every weight, so a module can run only if all replicas run it.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn
from zlib import crc32

import torch
from deepspeed.utils import z3_leaf_module, z3_leaf_parameter
from torch import Tensor, nn

from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Group
from hf_autotp.parallel.hooks import Hooks


def keep_in_lockstep(model: nn.Module, dp: Group, hooks: Hooks) -> None:
    """Has the replicas compare their paths wherever those may part. It must come after the engine's hooks."""
    if dp.size == 1:
        return
    for name, module in _branch_points(model, ""):
        hooks.before(module, _Comparison(dp, name).enter, prepend=True, with_kwargs=True)
    hooks.after(model, _Comparison(dp, "").leave, prepend=True)


def require_same_weights(loss: Tensor, names: Mapping[Tensor, str], dp: Group) -> None:
    """Refuses a backward pass that would reach other weights on another replica."""
    if dp.size == 1:
        return
    reached = sorted(names[leaf] for leaf in leaves_of(loss) if leaf in names and not z3_leaf_parameter(leaf))
    operation = "run a backward pass"
    operations = dp.announce(f"{operation} {crc32(' '.join(reached).encode())}")
    if len(set(operations)) == 1:
        return
    if not all(each.startswith(operation) for each in operations):
        _refuse(dp.places(operations))
    by_replica = list(map(set, dp.all_gather(reached)))
    _refuse(f"only some replicas' loss depends on {min(set.union(*by_replica) - set.intersection(*by_replica))}")


def _branch_points(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """Yields all modules but those inside transformers' own layers, whose paths follow from their arguments.

    A comparison is a message between hosts, which for every module would slow each pass down.
    """
    yield name, module
    if z3_leaf_module(module):  # whose weights are gathered together, whichever of them it uses
        return
    for child_name, child in module.named_children():
        path = f"{name}.{child_name}" if name else child_name
        if isinstance(module, nn.ModuleList) and all(map(_has_one_path, child.modules())):
            yield path, child
        else:
            yield from _branch_points(child, path)


def _has_one_path(module: nn.Module) -> bool:
    is_known = type(module).__module__.startswith(("torch.", "transformers.", "peft.", "hf_autotp.", "liger_kernel."))
    is_choice = isinstance(module, nn.ModuleDict) or (isinstance(module, nn.ModuleList) and _are_alike(module))
    return is_known and not (is_choice and len(list(module.children())) > 1)  # of experts or adapters


def _are_alike(modules: nn.ModuleList) -> bool:
    return len(set(map(type, modules))) == 1


class _Comparison(NamedTuple):
    """The hooks with which the replicas compare their paths at one module."""

    dp: Group
    name: str

    @torch.compiler.disable
    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A layer skips its cross-attention if it is given nothing to attend to.
        attends = any(each is not None for key, each in kwargs.items() if key.startswith(("encoder_hid", "cross_att")))
        self._require_same(f"run {self.name[-64:] or 'the model'}{' with cross-attention' if attends else ''}")

    @torch.compiler.disable
    def leave(self, model: nn.Module, args: tuple[Any, ...], output: object) -> None:
        self._require_same("end the forward pass")

    def _require_same(self, operation: str) -> None:
        if len(set(operations := self.dp.announce(operation))) > 1:
            _refuse(self.dp.places(operations))


def _refuse(difference: str) -> NoReturn:
    raise RefusalError(
        f"Under ZeRO-3 all replicas must use the same weights in each micro-batch, but {difference}. Use ZeRO stage 1 "
        "or 2, where each replica may take its own path."
    )


def leaves_of(loss: Tensor) -> Iterator[Tensor]:
    """Yields the tensors that a backward pass from `loss` would give a gradient."""
    pending: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if isinstance(leaf := getattr(node, "variable", None), Tensor):
            yield leaf
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)
