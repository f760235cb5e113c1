"""Everything private or recent that we rely on in torch, DeepSpeed, transformers and accelerate.

`CONTRACT` lists each name with its reason, and is checked on import. Private functions and variables are touched
only here; private methods are overridden where their class is subclassed.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import reduce
from importlib import import_module, metadata
from typing import Any

import torch
import torch.distributed as dist
from packaging.specifiers import SpecifierSet

VERSIONS = {
    "torch": ">=2.11",
    "deepspeed": ">=0.20.3,<0.21",
    "transformers": ">=5.27,<6",
    "accelerate": ">=1.16,<2",
}

CONTRACT = {
    "torch:_assert_async": "rejects a token outside the vocabulary without waiting for the GPU",
    "torch.distributed.distributed_c10d:_set_pg_timeout": "gives DeepSpeed's groups the user's ddp_timeout",
    "deepspeed.comm.torch:build_shm_op": "is switched off on CPU, where it can hang or crash",
    "deepspeed.runtime.config:_REMOVED_TOP_LEVEL_CONFIG_KEYS": "tells a removed key from a misspelt one",
    "deepspeed.runtime.config:_REMOVED_ZERO_CONFIG_KEYS": "tells a removed key from a misspelt one",
    "deepspeed.utils.groups:_init_tp_mesh_device": "makes the TP and DP groups before the engine exists",
    "deepspeed.utils.groups:_TENSOR_MODEL_PARALLEL_GROUP": "tells the callbacks a stock Trainer's TP size",
    "deepspeed.runtime.tensor_parallel.init_utils:_TP_MODEL_INIT_ARGS": "ties a process to its first engine's dtype",
    "deepspeed.module_inject.tp_shard:AutoTPMeta.training": "keeps split weights trainable",
    "deepspeed.module_inject.layers:VocabParallelLinear": "is the base of the split head",
    "deepspeed.module_inject.layers:VocabParallelEmbedding": "is the base of the split embedding",
    "deepspeed.module_inject.layers:TensorParallel_Layer._freeze_partition_sizes": "takes the plan's shard sizes",
    "deepspeed.module_inject.layers:TensorParallel_Layer._tp_partition": "cuts a weight by the plan",
    "deepspeed.module_inject.layers:TensorParallel_Layer._mark_uc_metadata": "describes a shard to checkpoints",
    "deepspeed.module_inject.layers:TensorParallel_Layer._set_param_uc_meta": "describes a shard to checkpoints",
    "deepspeed:DeepSpeedEngine.coalesce_grad_reduction": "lets ZeRO-2 reduce once a step",
    "deepspeed.checkpoint.affine:ParamAffineMap": "is the checkpoints' description of a shard",
    "accelerate.state:PartialState._shared_state": "is told of CPU ranks, and restored for each trainer",
    "accelerate.state:AcceleratorState._shared_state": "is restored for each trainer",
    "accelerate.state:GradientState._add_dataloader": "tells evaluation which loader is running",
    "accelerate.state:GradientState._remove_dataloader": "tells evaluation which loader is running",
    "transformers:Trainer._get_num_items_in_batch": "counts the targets of a micro-batch",
    "transformers:Trainer._maybe_log_save_evaluate": "is where ranks meet after callbacks",
    "transformers:Trainer._prepare_for_training": "builds the engine",
    "transformers:Trainer._save": "writes weights, tokenizer and arguments",
    "transformers:Trainer._track_num_input_tokens": "counts each token once for each TP rank",
    "transformers:Trainer.get_resumed_dataloader": "skips the batches that a checkpoint has seen",
    "transformers:Trainer.get_tp_size": "gives the true global batch",
    "transformers:Trainer.loss_is_scaled_for_ga": "says what a custom loss is a mean of",
}


def check(versions: Mapping[str, str] = VERSIONS, contract: Mapping[str, str] = CONTRACT) -> None:
    """Raise an ImportError that names the first dependency that lacks what we need."""
    for package, wanted in versions.items():
        if not SpecifierSet(wanted).contains(installed := metadata.version(package), prereleases=True):
            raise ImportError(
                f"hf_autotp needs {package}{wanted}, but {installed} is installed. Run: pip install '{package}{wanted}'"
            )
    for name, reason in contract.items():
        module, attributes = name.split(":")
        try:
            reduce(getattr, attributes.split("."), import_module(module))
        except (ImportError, AttributeError) as error:
            package = module.partition(".")[0]
            oldest = versions[package].split(",")[0].removeprefix(">=")
            raise ImportError(
                f"{package} {metadata.version(package)} lacks {module}.{attributes}, which hf_autotp relies on: it "
                f"{reason}. Upgrade hf_autotp, or run: pip install '{package}=={oldest}.*'"
            ) from error


check()

# torch 2.13 renamed these two, and warns of the old names.
all_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_into = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
assert_on_device = torch._assert_async


def hooks_of(module: torch.nn.Module) -> list[Callable[..., Any]]:
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for table in tables for hook in table.values()]


def move_hooks(old: torch.nn.Module, new: torch.nn.Module) -> None:
    """The tables themselves move, so that the hooks' handles still remove them."""
    vars(new).update({name: value for name, value in vars(old).items() if re.search("(for|back)ward.*hook", name)})


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    dist.distributed_c10d._set_pg_timeout(timeout, group)


@contextmanager
def without_shared_memory_op() -> Iterator[None]:
    """Keep DeepSpeed from compiling its CPU all-reduce, which we never call.

    Its build waits forever on the lock file of a killed build, and the op crashes unless LOCAL_SIZE is set.
    """
    backend: Any = import_module("deepspeed.comm.torch")
    build, backend.build_shm_op = backend.build_shm_op, lambda: None
    try:
        yield
    finally:
        backend.build_shm_op = build


def removed_config_keys() -> dict[str, str]:
    """DeepSpeed's own explanation of each key that it no longer takes."""
    config = import_module("deepspeed.runtime.config")
    zero_keys = {f"zero_optimization.{key}": why for key, why in config._REMOVED_ZERO_CONFIG_KEYS.items()}
    return config._REMOVED_TOP_LEVEL_CONFIG_KEYS | zero_keys


def deepspeed_groups(tp_size: int) -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
    """This rank's TP and DP groups, as the engine will use them."""
    groups = import_module("deepspeed.utils.groups")
    groups._init_tp_mesh_device(tensor_model_parallel_size=tp_size)
    return groups.get_tensor_model_parallel_group(), groups.get_data_parallel_group()


def deepspeed_tp_size() -> int:
    group = import_module("deepspeed.utils.groups")._TENSOR_MODEL_PARALLEL_GROUP
    return 1 if group is None else group.size()


@contextmanager
def building_engine() -> Iterator[None]:
    """Lets a process build a second engine with another dtype, and drops the warning that the model is split."""
    record: Any = import_module("deepspeed.runtime.tensor_parallel.init_utils")
    record._TP_MODEL_INIT_ARGS = None

    def is_news(entry: logging.LogRecord) -> bool:
        return "ds_autotp_parsed" not in entry.getMessage()

    logger = logging.getLogger("DeepSpeed")
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


@contextmanager
def as_running_loader(loader: object) -> Iterator[None]:
    """`gather_for_metrics` and `batch_eval_metrics` ask accelerate for the loader that is being iterated."""
    state = import_module("accelerate.state").GradientState()
    state._add_dataloader(loader)
    try:
        yield
    finally:
        if loader in state.dataloader_references:
            state._remove_dataloader(loader)


def accelerate_states() -> tuple[dict[str, Any], dict[str, Any]]:
    """The two process-wide dictionaries behind every PartialState and AcceleratorState."""
    state = import_module("accelerate.state")
    return state.PartialState._shared_state, state.AcceleratorState._shared_state
