"""DeepSpeed's engine, with steps that equal one process's and with the trainers' checkpoints and export."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from accelerate.utils import DataLoaderConfiguration
from deepspeed import DeepSpeedEngine
from torch import Tensor
from torch.utils.data import DataLoader

from hf_autotp.data.loader import GroupLoader
from hf_autotp.engine.guards import fingerprint
from hf_autotp.loop.checkpoints import load_checkpoint, save_checkpoint
from hf_autotp.loop.loader import MicroBatch, StepLoader
from hf_autotp.mesh import Mesh
from hf_autotp.parallel.causal_loss import loss_only
from hf_autotp.parallel.collectives import all_reduce
from hf_autotp.rng import first_ranks_rng, fork_rng
from hf_autotp.weights import DEFAULT_SHARD_SIZE
from hf_autotp.weights.files import check_shard_size
from hf_autotp.weights.saving import ModelSaver


class Engine(DeepSpeedEngine):
    """All ranks must call its methods together."""

    mesh: Mesh
    steps: StepLoader | None
    seed: int  # of the steps' random streams
    step_loss: Tensor | None = None  # the mean over the last step's global batch
    _loss_so_far: Tensor | None = None  # None between two steps
    _calls = 0  # of forward, for this micro-batch

    @classmethod
    def adopt(cls, engine: Any, mesh: Mesh, steps: StepLoader | None) -> Self:
        """DeepSpeed offers no way to choose the class of its engine, so the one that it made is converted."""
        engine.__class__ = cls
        engine.mesh, engine.steps, engine.seed = mesh, steps, mesh.broadcast(torch.initial_seed)
        return engine

    @property
    def is_main_process(self) -> bool:
        return self.mesh.rank == 0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._micro_batch is None and self.mesh.tp.size > 1:
            self.mesh.tp.barrier(f"run the model on inputs {fingerprint(args, kwargs)}")
        with self._random_stream():
            return super().forward(*args, **kwargs)

    def compute_loss(self, batch: dict[str, Any]) -> Tensor:
        """The model's own loss. Under TP, unlike `engine(**batch).loss`, it never holds whole logits."""
        with loss_only(self.module):
            return self(**batch)["loss"]

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """`loss` is the mean over this micro-batch. It is weighted so that the step's is the mean over all."""
        weight: Tensor | float = 1 / self.gradient_accumulation_steps() if scale_wrt_gas else 1.0
        if (micro := self._micro_batch) is not None:
            weight = micro.weight
            self.set_gradient_accumulation_boundary(micro.is_last)
        weighted = loss * weight
        term = torch.where(torch.as_tensor(weight, device=loss.device) > 0, weighted.detach().float(), 0)
        self._loss_so_far = term if self._loss_so_far is None else self._loss_so_far + term
        return super().backward(weighted, retain_graph, scale_wrt_gas=False)

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        if self.is_gradient_accumulation_boundary() and self._loss_so_far is not None:
            self.mesh.barrier("train a step")
            self.step_loss, self._loss_so_far = all_reduce(self._loss_so_far, self.mesh.dp) / self.mesh.dp.size, None
        self._calls = 0
        super().step(lr_kwargs)

    def prepare_loader(self, loader: DataLoader[Any]) -> GroupLoader:
        """For evaluation: deals one process's batches to the replicas. Its `gather` joins their results."""
        return GroupLoader(loader, self.mesh, DataLoaderConfiguration())

    def save_model(self, folder: str | Path, tokenizer: Any = None, max_shard_size: str = DEFAULT_SHARD_SIZE) -> None:
        """Write plain safetensors, or a PEFT model's adapter."""

        def write_files(scratch: Path, weights: dict[str, Tensor]) -> None:
            if hasattr(self.module, "save_pretrained"):
                self.module.save_pretrained(scratch, state_dict=weights)
            else:  # copies, since safetensors refuses tied weights
                safetensors.torch.save_file({n: w.clone() for n, w in weights.items()}, scratch / "model.safetensors")
            if tokenizer is not None:
                tokenizer.save_pretrained(scratch)

        limit = check_shard_size(max_shard_size)
        ModelSaver(self.module, self.mesh, self.is_main_process, write_files, limit).save(Path(folder))

    def save_16bit_model(self, save_dir: str | Path, *args: Any, **kwargs: Any) -> bool:
        """DeepSpeed's name for `save_model`."""
        self.save_model(save_dir)
        return True

    def save_checkpoint(
        self,
        save_dir: str | Path,
        tag: None = None,
        client_state: dict[str, Any] | None = None,
        keep: int | None = None,
    ) -> Path:
        """Write `save_dir/checkpoint-<step>` atomically, and then remove all but the newest `keep`."""
        _refuse_tag(tag)
        if self._loss_so_far is not None:
            raise RuntimeError(
                "A checkpoint within a step would lose the gradients so far. Save after engine.step(), and only if "
                "engine.is_gradient_accumulation_boundary() was true before it."
            )
        return save_checkpoint(self, Path(save_dir), client_state or {}, keep)

    def load_checkpoint(
        self, load_dir: str | Path, tag: None = None, ignore_data_skip: bool = False
    ) -> tuple[str | None, dict[str, Any] | None]:
        """From a checkpoint of any layout, or the newest whole one in a folder; (None, None) if that has none."""
        _refuse_tag(tag)
        return load_checkpoint(self, Path(load_dir), ignore_data_skip)

    @property
    def _micro_batch(self) -> MicroBatch | None:
        """None for a batch that did not come from our loader."""
        return None if self.steps is None else self.steps.current

    @contextmanager
    def _random_stream(self) -> Iterator[None]:
        if not (self.module.training and torch.is_grad_enabled()):
            with first_ranks_rng(self.mesh.device, self.mesh.tp):
                yield
            return
        dp, micro = self.mesh.dp, self._micro_batch
        number = micro.number if micro else self.micro_steps % self.gradient_accumulation_steps() * dp.size + dp.rank
        self._calls += 1
        with fork_rng(self.mesh.device, self.seed, self.global_steps, number, self._calls):
            yield


def _refuse_tag(tag: object) -> None:
    if tag is not None:
        raise ValueError(
            f"tag is {tag!r}, but checkpoints are named by their step. Leave it out, or use another folder."
        )
