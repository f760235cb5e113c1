"""Everything private that we rely on in TRL, checked on import as `hf_autotp._upstream` checks the rest."""

from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec
from types import MethodType, SimpleNamespace
from typing import Any

from hf_autotp._contract import Contract, check
from hf_autotp.overrides import temporarily, with_globals

VERSIONS = {"trl": ">=1.20,<2"}

REQUIRED: Contract = {
    "trl:DPOTrainer": {
        "_precompute_ref_logps(dataset, name, batch_size)": "would have every rank read a file that only the first has",
        "self._metrics": "holds the figures of the next log",
        "self._total_train_tokens": "counts the tokens so far",
    },
    "trl:SFTTrainer": {
        "self._metrics": "holds the figures of the next log",
        "self._total_train_tokens": "counts the tokens so far",
    },
    "trl.trainer.dpo_trainer": {
        "SyncRefModelCallback(ref_model, accelerator)": "would update the first TP rank's shards alone",
        "add_fused_lm_head(model, ...)": "gives the models the forward that scores their tokens",
        "hash_module(module)": "would load the full reference model",
        "prepare_deepspeed(model, accelerator)": "would give the reference model to stock AutoTP",
    },
    "trl.trainer.sft_trainer": {"add_fused_lm_head(model, ...)": "gives the model the forward that scores its tokens"},
    "trl.trainer.utils": {"maybe_gather_lm_head_ctx": "gathers a weight that a call of the head gathers itself"},
    "trl.trainer.utils:_ChunkedLogProbFunction": {
        "forward(ctx, hidden, weight, bias, targets, temperature, chunk_size, final_logit_softcapping, logit_scale, "
        "outputs, support_ids, score_ids)": "multiplies by the head's weight, and is replaced for a sharded head",
    },
    "datasets:Dataset": {"self._fingerprint": "names the cache of DPO's reference log-probabilities"},
}

if find_spec("trl") is None:
    raise ImportError("hf_autotp.trl needs TRL. Run: pip install 'hf_autotp[trl]'")
check(VERSIONS, REQUIRED, user="hf_autotp.trl")


def replacing_in(module: str, **names: Any) -> AbstractContextManager[None]:
    """Has the code of one of TRL's trainer modules find `names` in place of its own, until the block ends."""
    return temporarily(import_module(f"trl.trainer.{module}"), **names)


def with_kernel(fused_forward: Any, kernel: Any, gathering: Any) -> MethodType:
    """Returns a copy of the forward from `add_fused_lm_head` that calls `kernel` inside `gathering`.

    TRL stays as it is.
    """
    names = {"_ChunkedLogProbFunction": SimpleNamespace(apply=kernel), "maybe_gather_lm_head_ctx": gathering}
    return MethodType(with_globals(fused_forward.__func__, **names), fused_forward.__self__)


def fingerprint_of(dataset: Any) -> str:
    return dataset._fingerprint
