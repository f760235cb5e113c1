"""The planner's answer, and what it takes to run the layout that it recommends."""

import json
import shlex
from dataclasses import asdict, dataclass
from typing import Any

from hf_autotp._upstream import CHECKPOINTING
from hf_autotp.config.normalise import Config
from hf_autotp.errors import RefusalError
from hf_autotp.parallel.replay import Replay
from hf_autotp.planner.machines import Hardware
from hf_autotp.planner.search import Estimate
from hf_autotp.planner.terms import NO_LOW_PRECISION, LowPrecision, Workload


@dataclass(frozen=True)
class Report:
    job: Workload
    hardware: Hardware
    layouts: list[Estimate]
    recommended: Estimate | None  # None if nothing fits
    remedies: list[str]  # and then these are the changes under which something would
    low_precision: LowPrecision = NO_LOW_PRECISION
    warnings: tuple[str, ...] = ()  # about the question, whatever the layout
    optim: str | None = None  # the argument for the optimizer that was asked about
    deals_experts: bool = True

    def deepspeed_config(self) -> Config:
        choice = self._chosen().choice
        return {"tensor_parallel": {"autotp_size": choice.tp_size}, "zero_optimization": choice.zero_optimization()}

    def launch_command(self, script: str = "train.py", config_file: str | None = None) -> str:
        """Returns the command for a script that parses `TrainingArguments`. Without a file, the config stands in it."""
        choice, nodes = self._chosen().choice, self.hardware.nodes
        launcher = f"torchrun --nproc_per_node {self.hardware.gpus_per_node}"
        if nodes > 1:
            launcher += f' --nnodes {nodes} --node_rank "$NODE_RANK" --master_addr "$MASTER_ADDR"'
        flags = {
            "deepspeed": config_file or json.dumps(self.deepspeed_config()),
            "per_device_train_batch_size": choice.micro_batch,
            "gradient_accumulation_steps": choice.accumulation,
            CHECKPOINTING: str(choice.checkpointing).lower(),
            "bf16": "true",
        }
        flags |= dict.fromkeys(Replay(choice.offload_activations, choice.keep_attention).names, "true")
        if self.optim is not None:
            flags["optim"] = self.optim
        if not self.deals_experts:
            flags["autotp_deal_experts"] = "false"
        if self.low_precision.fp8:
            flags["autotp_fp8"] = "true"
        if self.job.async_save:
            flags["autotp_async_save"] = "true"
        words = (str(word) for name, value in flags.items() for word in (f"--{name}", value))
        return f"{launcher} {shlex.join([script, *words])}"

    def as_dict(self) -> dict[str, Any]:
        """Returns the report for JSON. Memory and traffic are in bytes."""
        fits = self.recommended is not None
        return {
            "layouts": list(map(_as_dict, self.layouts)),
            "recommended": _as_dict(self._chosen()) if fits else None,
            "deepspeed_config": self.deepspeed_config() if fits else None,
            "launch_command": self.launch_command() if fits else None,
            "remedies": self.remedies,
            "warnings": list(self.warnings),
        }

    def _chosen(self) -> Estimate:
        if self.recommended is None:
            raise RefusalError(f"No layout fits. One would with {', or '.join(self.remedies)}.")
        return self.recommended


def _as_dict(estimate: Estimate) -> dict[str, Any]:
    memory = estimate.memory._asdict() | {"total": estimate.memory.total}
    figures = asdict(estimate) | {"memory": memory, "traffic": estimate.traffic._asdict()}
    figures |= {"step_seconds": estimate.step_seconds, "unmeasured": list(estimate.unmeasured)}
    return figures.pop("choice") | figures
