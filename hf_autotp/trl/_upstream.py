"""Everything private that we rely on in TRL, checked on import as `hf_autotp._upstream` checks the rest."""

from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec
from types import MethodType, SimpleNamespace
from typing import Any

from hf_autotp._contract import check
from hf_autotp.overrides import temporarily, with_globals

VERSIONS = {"trl": ">=1.20,<2"}

CONTRACT = {
    "trl.trainer.utils:_ChunkedLogProbFunction": "multiplies by the head's weight, and is replaced for a split head",
    "trl.trainer.utils:maybe_gather_lm_head_ctx": "gathers a weight that a call of the head gathers itself",
    "trl.trainer.sft_trainer:add_fused_lm_head": "gives the model the forward that scores its tokens",
    "trl.trainer.dpo_trainer:add_fused_lm_head": "gives the models the forward that scores their tokens",
    "trl.trainer.dpo_trainer:prepare_deepspeed": "would give the reference model to stock AutoTP",
    "trl.trainer.dpo_trainer:hash_module": "would load the whole reference model",
    "trl.trainer.dpo_trainer:SyncRefModelCallback": "would update the first TP rank's shards alone",
    "trl:DPOTrainer._precompute_ref_logps": "would have every rank read a file that only the first has",
}

if find_spec("trl") is None:
    raise ImportError("hf_autotp.trl needs TRL. Run: pip install 'hf_autotp[trl]'")
check(VERSIONS, CONTRACT)


def replacing_in(module: str, **names: Any) -> AbstractContextManager[None]:
    """Inside, the code of one of TRL's trainer modules finds `names` in place of its own."""
    return temporarily(import_module(f"trl.trainer.{module}"), **names)


def with_kernel(fused_forward: Any, kernel: Any, gathering: Any) -> MethodType:
    """A copy of the forward from `add_fused_lm_head` that calls `kernel` inside `gathering`. TRL stays as it is."""
    names = {"_ChunkedLogProbFunction": SimpleNamespace(apply=kernel), "maybe_gather_lm_head_ctx": gathering}
    return MethodType(with_globals(fused_forward.__func__, **names), fused_forward.__self__)


def fingerprint_of(dataset: Any) -> str:
    return dataset._fingerprint
