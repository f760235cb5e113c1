"""Names the role of a layer in a sharding. The words are those of transformers' TP plans."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from fnmatch import fnmatchcase
from functools import cache

from deepspeed.module_inject.autotp_config import AutoTPConfig
from transformers import PreTrainedModel

from hf_autotp.sharding.model_configs import text_config_of


class Style(Enum):
    COLUMN = auto()  # gives each rank its heads or features. If it fuses query, key and value, it does so head by head.
    PACKED = auto()  # a column of several sections: gate and up, or query, key and value
    ROW = auto()  # sums them up again
    GATHERED = auto()  # has a sharded weight, but takes and gives full activations, which suits any architecture
    LATENT = auto()  # is replicated, and feeds a block's columns
    BY_HEAD = auto()  # is replicated, and treats each head alone
    REPLICATED = auto()  # is replicated, with all that is inside it
    EMBEDDING = auto()  # is sharded by its rows
    STRUCTURAL = auto()  # says what the module's structure tells anyway


_WORDS = {
    Style.COLUMN: "colwise unit_colwise",
    Style.PACKED: "packed_colwise",
    Style.ROW: "rowwise unit_rowwise",
    Style.GATHERED: "colwise_gather_output colwise_rep rowwise_split_input rowwise_rep packed_rowwise",
    Style.LATENT: "mla_kv_a_proj",
    Style.BY_HEAD: "replicated_with_grad_allreduce",
    Style.REPLICATED: "replicate ep_router megamoe_router",
    Style.EMBEDDING: "embedding_rowwise embedding_colwise",
    Style.STRUCTURAL: """
        moe_tp_experts megamoe_experts moe_identity_expert grouped_gemm ep_dispatch_experts
        local_params all_reduce sequence_parallel
    """,
}
STYLES = {word: style for style, words in _WORDS.items() for word in words.split()}

_USUAL_NAMES = {
    Style.REPLICATED: "gate router wg shared_expert_gate indexer",  # they choose, often by reading their weights
    Style.COLUMN: """
        q_proj k_proj v_proj query key value q k v q_lin k_lin v_lin query_key_value q_b_proj kv_b_proj
        gate_proj up_proj fc1 fc_in c_fc dense_h_to_4h wi wi_0 wi_1 w1 w3 lin1 intermediate.dense
    """,
    Style.PACKED: "qkv_proj c_attn Wqkv gate_up_proj input_linear Wi",
    Style.ROW: "o_proj out_proj dense c_proj o out_lin down_proj fc2 fc_out dense_4h_to_h wo Wo w2 lin2 output_linear",
    Style.LATENT: "q_a_proj q_a_layernorm kv_a_proj_with_mqa kv_a_layernorm",
}
_USUAL = {name: style for style, names in _USUAL_NAMES.items() for name in names.split()}
# Elsewhere these names mean too many things.
TOWER_STYLES = {
    **dict.fromkeys(["attn.qkv", "self_attn.qkv", "attention.qkv"], Style.PACKED),
    **dict.fromkeys(["attn.proj", "self_attn.proj", "attention.proj", "projection_layer", "linear_fc2"], Style.ROW),
    "linear_fc1": Style.COLUMN,
}

StyleRule = Callable[[str], Style | None]  # from a module's name


def by_pattern(styles: Mapping[str, Style]) -> StyleRule:
    """Gives styles by patterns, each of which matches the end of a name. The first match counts."""
    return cache(lambda name: next((styles[end] for end in styles if fnmatchcase(f".{name}", f"*.{end}")), None))


def from_names_and_plan(model: PreTrainedModel) -> StyleRule:
    """Gives styles by the usual names and then by the model's TP plan.

    The names come first, because a plan may gather what we can shard: a fused or a normalised projection.
    """
    configs = model.config, text_config_of(model.config)
    plans = [*(getattr(config, "base_model_tp_plan", None) or {} for config in configs), model.tp_plan or {}]
    planned = {end: STYLES[word] for plan in plans for end, word in plan.items() if word in STYLES}
    return by_pattern(_USUAL | {end: style for end, style in planned.items() if end not in _USUAL})


def from_partition_config(tp_specs: AutoTPConfig, model_type: str, is_linear: Callable[[str], bool]) -> StyleRule:
    """Gives styles by DeepSpeed's specs. As under DeepSpeed, a linear layer that no spec matches is replicated."""

    def style_of(name: str) -> Style | None:
        if not is_linear(name):
            return None
        spec = tp_specs.find_matching_spec(f"{name}.weight", model_type)
        kind = "skip" if spec is None else spec.partition_type.value
        if spec is None or kind != "column":
            return Style.ROW if kind == "row" else Style.REPLICATED
        if spec.gather_output:
            return Style.GATHERED
        return Style.PACKED if spec.shape else Style.COLUMN

    return style_of
