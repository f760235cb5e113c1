"""The engine that a model is under. It hooks into the model, so it has to go before the model gets another."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import deepspeed
from torch import nn
from torch.utils.hooks import RemovableHandle

from hf_autotp import _upstream
from hf_autotp.config.normalise import Config
from hf_autotp.engine.sliced_zero import SlicedZero
from hf_autotp.mesh import Mesh
from hf_autotp.overrides import temporarily

_FOR_A_FORWARD_PASS = "zero_optimization", "tensor_parallel", "bf16", "fp16", "data_types", "torch_autocast"

_engines: WeakKeyDictionary[nn.Module, tuple[ref[Any], list[RemovableHandle]]] = WeakKeyDictionary()


@contextmanager
def building_engine(mesh: Mesh) -> Iterator[None]:
    """ZeRO-3 groups parameters by their sizes, and then sums each group's gradient norm over the TP group.

    Ranks with uneven shards would make different numbers of groups, and hang. So all go by the largest shard.
    """

    def group_alike(make_groups: Callable[[], Any], parameters: list[Any]) -> Any:
        sizes = mesh.tp.all_gather([parameter.partition_numel() for parameter in parameters])
        with ExitStack() as stack:
            for parameter, each in zip(parameters, zip(*sizes, strict=True), strict=True):
                stack.enter_context(temporarily(parameter, partition_numel=partial(max, each)))
            return make_groups()

    with _upstream.building_engine(), _upstream.around_sub_groups(group_alike):
        yield


def note_engine(engine: Any, mesh: Mesh) -> None:
    hooks = []
    SlicedZero.adopt(engine.optimizer)
    if engine.zero_optimization_stage() == 3:  # where a call that only some ranks make would wait for ever
        hooks.append(engine.module.register_forward_pre_hook(partial(_meet, mesh), prepend=True))
    _engines[engine.module] = ref(engine), hooks


def release_engines(model: nn.Module) -> None:
    """Also of the models inside it, which PEFT may have wrapped since."""
    for module in filter(_engines.__contains__, model.modules()):
        reference, hooks = _engines.pop(module)
        for hook in hooks:
            hook.remove()
        if (engine := reference()) is not None:
            _upstream.destroy_engine(engine)


def start_standby_engine(model: nn.Module, mesh: Mesh, config: Config) -> None:
    """An engine with no optimizer, which gathers a partitioned model's weights until it is trained."""
    settings = {key: config[key] for key in _FOR_A_FORWARD_PASS if key in config}
    with building_engine(mesh):
        engine, *_ = deepspeed.initialize(model=model, config={**settings, "train_micro_batch_size_per_gpu": 1})
    if (check := getattr(engine, "first_dataloader_check", None)) is not None:
        check.remove()  # it cannot compare the caches that generation passes
    note_engine(engine, mesh)  # its hooks on the model keep it alive


def _meet(mesh: Mesh, model: nn.Module, args: Any) -> None:
    mesh.barrier("run the model")
