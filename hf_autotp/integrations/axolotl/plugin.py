"""Leads an axolotl run through its hooks: the config, the number of steps, the model's load and the final save."""

from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

from accelerate.utils import patch_environment
from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from hf_autotp import _upstream  # noqa: F401  First, so that an unsuitable dependency is named.
from hf_autotp.integrations.axolotl.features import check_config
from hf_autotp.integrations.loading import leaving_weights_unread
from hf_autotp.log import logger
from hf_autotp.mesh import Mesh
from hf_autotp.run.arguments import declare_ranks, job_of
from hf_autotp.training.arguments import TrainingArguments


class AutoTPSettings(BaseModel):
    """The keys that the plug-in adds to axolotl's config. It fills the first two itself."""

    autotp_size: int | None = None
    autotp_deepspeed: str | dict[str, Any] | None = None
    autotp_check: bool = True
    autotp_fp8: bool = False
    autotp_deal_experts: bool = True
    autotp_offload_activations: bool = False
    autotp_keep_attention: bool = False
    autotp_async_save: bool = False
    autotp_keep_global_batch: bool = False


class AutoTPPlugin(BasePlugin):
    """Has `axolotl train` use hf_autotp if the config has `tensor_parallel_size` or `deepspeed`."""

    def __init__(self) -> None:
        super().__init__()
        self._is_asked_for = False  # by the config
        self._trains = False  # which axolotl's other commands do not
        self._loading = ExitStack()

    def register(self, cfg: Any) -> None:
        """Takes two keys out of the config, for which axolotl would start its own tensor parallelism and zero.Init."""
        for theirs, ours in (("tensor_parallel_size", "autotp_size"), ("deepspeed", "autotp_deepspeed")):
            if (value := cfg.pop(theirs, None)) is not None:
                cfg[ours] = value
        self._is_asked_for = cfg.get("autotp_size") is not None or cfg.get("autotp_deepspeed") is not None

    def get_input_args(self) -> str:
        return f"{__name__}.AutoTPSettings"

    def get_training_args_mixin(self) -> str | None:
        return "hf_autotp.TrainingArguments" if self._is_asked_for else None

    def load_datasets(self, cfg: Any, preprocess: bool = False) -> None:
        """Starts the job, in the only hook between the finished config and axolotl's count of the steps."""
        if preprocess or not self._is_asked_for:
            return
        logger.filters.clear()  # axolotl gives each new logger one that would hide the summary
        check_config(cfg)
        timeout = cfg.ddp_timeout or TrainingArguments.ddp_timeout
        job = job_of(SimpleNamespace(**_arguments_of(cfg), ddp_timeout=timeout, use_cpu=False))
        assert job is not None
        declare_ranks(job.mesh)
        _estimate_packing_as_one_process(job.mesh)
        replicas = job.mesh.size if cfg.autotp_keep_global_batch else job.mesh.dp.size
        cfg.batch_size = cfg.micro_batch_size * cfg.gradient_accumulation_steps * replicas
        cfg.experimental_skip_move_to_device = True
        self._trains = True

    def pre_model_load(self, cfg: Any) -> None:
        if self._trains:
            self._loading.enter_context(leaving_weights_unread())

    def post_model_build(self, cfg: Any, model: object) -> None:
        self._loading.close()

    def get_training_args(self, cfg: Any) -> dict[str, Any] | None:
        return _arguments_of(cfg) | {"autotp_seq_len": cfg.sequence_len} if self._trains else None

    def get_trainer_cls(self, cfg: Any) -> type | None:
        # Not before now: the import fixes the fields of axolotl's training arguments.
        from hf_autotp.integrations.axolotl.trainer import AutoTPTrainer

        return AutoTPTrainer if self._trains else None

    def post_trainer_create(self, cfg: Any, trainer: object) -> None:
        if self._trains:
            cfg.local_rank = None  # or that rank would save the model alone, at the end and on Ctrl-C


def _arguments_of(cfg: Any) -> dict[str, Any]:
    settings = cfg.to_dict()
    arguments = {name: settings.get(name) for name in AutoTPSettings.model_fields}
    arguments["deepspeed"] = arguments.pop("autotp_deepspeed")
    return arguments


def _estimate_packing_as_one_process(mesh: Mesh) -> None:
    """Keeps the length of a packed epoch, and so the schedule, from depending on the number of ranks."""
    from axolotl.utils.samplers import MultipackBatchSampler

    MultipackBatchSampler.__init__ = patch_environment(world_size=1)(MultipackBatchSampler.__init__)
    MultipackBatchSampler.gather_len_batches = lambda sampler, num: mesh.broadcast(lambda: num)
