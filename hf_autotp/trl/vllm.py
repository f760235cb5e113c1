"""Generation on a vLLM server, which gets whole, merged weights and each prompt once."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from trl.generation import vllm_generation

from hf_autotp.deferred import values_of
from hf_autotp.engine.sharded_model import records_in
from hf_autotp.errors import RefusalError
from hf_autotp.overrides import temporarily
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.trl.replicas import ReplicaAccelerator


class ShardedVLLMGeneration(vllm_generation.VLLMGeneration):
    """All ranks must make it and call `sync_weights`. Only the first rank of each TP group calls `generate`."""

    accelerator: ReplicaAccelerator

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # TRL would save an adapter's shards, for a server that can load adapters.
        with temporarily(vllm_generation, select_adapter_sync=lambda *args, **kwargs: False):
            super().__init__(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        view = self.accelerator
        collectives = {"gather_object": view.gather_object, "broadcast_object_list": view.broadcast_object_list}
        with view.among_replicas(), temporarily(vllm_generation, **collectives):
            return super().generate(*args, **kwargs)

    def sync_weights(self) -> None:
        # vLLM's engine takes any process with the index 0 for the sender, so here a process is a rank again.
        with temporarily(self, accelerator=self.accelerator.state), records_in(self.model)[0].watch.paused():
            super().sync_weights()

    def _iter_model_params(self) -> Iterator[tuple[str, Tensor]]:
        """Yields one whole tensor at a time. An adapter is cut as its layer is, so TRL can merge the shards."""
        shardings = shardings_of(self.model)
        by_name = {_served_name(name): shardings.get(weight) for name, weight in self.model.named_parameters()}
        for name, tensor in super()._iter_model_params():
            sharding = by_name.get(name)
            yield name, values_of(tensor) if sharding is None else sharding.gather(values_of(tensor))


def refuse_colocation(args: Any) -> None:
    if args.use_vllm and args.vllm_mode == "colocate":
        raise RefusalError(
            'vllm_mode="colocate", which is the default, does not work with hf_autotp. Start a vLLM server on other '
            'GPUs, and set vllm_mode="server".'
        )


def _served_name(name: str) -> str:
    return name.removeprefix("base_model.model.").replace(".base_layer", "").replace("modules_to_save.default.", "")
