"""Shards a mixer by heads: a gated delta net, Mamba2, or a gated short convolution.

transformers' own forward runs on the shards. Only the projections are sharded for good. The convolution, the decays and
the norm are tiny, so they stay replicated, and each rank cuts out its part when it runs.
"""

from typing import Any

from torch import nn

from hf_autotp._upstream import shape_of
from hf_autotp.sharding.capabilities import Extra
from hf_autotp.sharding.families import is_unpatched
from hf_autotp.sharding.forwards import has_own_forward
from hf_autotp.sharding.matching import norm_formula
from hf_autotp.sharding.obstacles import find_hook
from hf_autotp.sharding.parts import Member, Mixer, SharedStates, SpreadNorm
from hf_autotp.sharding.spec import ShardSpec, even_spans, split_heads
from hf_autotp.sharding.survey import Survey, features_of, is_linear

_ROWS = "out_proj", "o_proj"


def is_mixer(module: nn.Module) -> bool:
    """Tells whether a module mixes tokens by a recurrence or a convolution."""
    return hasattr(module, "A_log") or any(isinstance(child, nn.Conv1d) for child in module.children())


def plan_mixer(module: nn.Module, survey: Survey, tp_size: int) -> Mixer | None:
    """Returns the mixer sharded by heads, or None if the module is none that we know, or has too few heads."""
    if Extra.FURTHER_SHARDS not in survey.extras or find_hook(module, "") is not None:
        return None
    if any(map(survey.declared_style, module.children())):  # as a user's own plan keeps its layers whole
        return None
    # Other code may hand its weights to a GPU's kernel, where the dry run does not look.
    if has_own_forward(module, survey.core) or not is_unpatched(type(module).forward):
        return None
    if not survey.is_familiar(module) or survey.is_shared(module):
        return None
    if _has(module, "num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim", "A_log"):
        return _plan_delta_net(module, tp_size)
    if _has(module, "num_heads", "head_dim", "n_groups", "ssm_state_size", "A_log", "norm"):
        return _plan_mamba2(module, survey.core, tp_size)
    if isinstance(getattr(module, "conv", None), nn.Conv1d) and _has(module, "in_proj"):
        return _plan_short_convolution(module, tp_size)
    return None


def _has(module: nn.Module, *names: str) -> bool:
    return all(hasattr(module, name) for name in names)


def _plan_delta_net(module: Any, tp_size: int) -> Mixer | None:
    if tp_size > module.num_k_heads:
        return None
    key_heads, readers = ShardSpec.of(even_spans(module.num_k_heads, tp_size)), module.num_v_heads // module.num_k_heads
    heads = key_heads.scaled(readers)
    keys, values = key_heads.scaled(module.head_k_dim), heads.scaled(module.head_v_dim)
    convolved = ShardSpec.packed(keys, keys, values)
    specs = {
        **dict.fromkeys(["in_proj_qkv", "conv1d"], convolved),
        **dict.fromkeys(["q_proj", "k_proj"], keys),
        **dict.fromkeys(["in_proj_z", "v_proj", "g_proj"], values),
        **dict.fromkeys(["in_proj_a", "in_proj_b", "a_proj", "b_proj", "A_log", "dt_bias"], heads),
        # These two are ordered by key head.
        "in_proj_qkvz": key_heads.scaled(2 * module.head_k_dim + 2 * readers * module.head_v_dim),
        "in_proj_ba": heads.scaled(2),
    }
    counts = {"num_k_heads": key_heads, "num_v_heads": heads, "key_dim": keys, "value_dim": values}
    return _mixer(module, specs, values, {**counts, "conv_dim": convolved}, by_head=("norm", "o_norm"))


def _plan_mamba2(module: Any, model: nn.Module, tp_size: int) -> Mixer | None:
    if tp_size > module.num_heads or module.num_heads % module.n_groups:
        return None
    sharing = split_heads(module.num_heads, module.n_groups, tp_size)  # a group's heads read the same B and C
    heads, groups = sharing.query, sharing.key_value
    features, states = heads.scaled(module.head_dim), groups.scaled(module.ssm_state_size)
    b_and_c = held = ShardSpec.packed(states, states)
    if groups.has_duplicates:  # which a weight cannot have in part: ZeRO's gradient norm counts it whole or not at all
        held = ShardSpec.even(b_and_c.total, tp_size)
    convolved = ShardSpec.packed(features, b_and_c)
    specs = {
        "in_proj": ShardSpec.packed(features, features, held, heads),
        "mup_vector": ShardSpec.packed(features, convolved, heads).along(-1),
        "conv1d": convolved,
        "norm": features,
        **dict.fromkeys(["A_log", "dt_bias", "D"], heads),
    }
    counts = {"num_heads": heads, "n_groups": groups, "intermediate_size": features, "conv_dim": convolved}
    if (mixer := _mixer(module, specs, features, counts)) is None:
        return None
    if groups.has_duplicates:
        mixer.shared_states = SharedStates(module.in_proj, held, b_and_c)
    if not list(module.norm.parameters()):
        return mixer
    if (formula := norm_formula(module.norm, model, {1, module.n_groups})) is None:
        return None
    if tp_size > formula.groups:
        del mixer.tables[module.norm, "weight"]
        mixer.spread_norm = SpreadNorm(module.norm, features, formula)
    elif hasattr(module.norm, "n_groups"):
        mixer.settings[module.norm, "n_groups"] = groups.sizes
    return mixer


def _plan_short_convolution(module: Any, tp_size: int) -> Mixer | None:
    if module.conv.groups != module.conv.out_channels or module.conv.groups < tp_size:
        return None
    channels = ShardSpec.even(module.conv.groups, tp_size)
    return _mixer(module, {"in_proj": ShardSpec.packed(*[channels] * 3), "conv": channels}, channels, {})


def _mixer(
    module: nn.Module,
    specs: dict[str, ShardSpec],
    features: ShardSpec,
    counts: dict[str, ShardSpec],
    by_head: tuple[str, ...] = (),
) -> Mixer | None:
    """Returns the part, or None unless each member that has values is known and of the size that its spec has.

    Args:
        specs: By the members' names. A linear layer's is that of its outputs.
        counts: The module's attributes that count heads or features.
        by_head: The members that treat each head alone.
    """
    children = dict(module.named_children())
    row = next((children.pop(name) for name in _ROWS if name in children), None)
    if row is None or not is_linear(row) or features_of(row, dim=1) != features.total:
        return None
    columns: dict[nn.Module, ShardSpec] = {}
    tables: dict[tuple[nn.Module, str], ShardSpec] = {}
    for name, child in children.items():
        if name in by_head or not list(child.parameters()):
            continue
        if name in specs and is_linear(child) and features_of(child, dim=0) == specs[name].total:
            columns[child] = specs[name]
        elif name in specs and not isinstance(child, nn.Linear) and not list(child.children()):
            tables |= {(child, key): specs[name] for key, _ in child.named_parameters()}
        else:
            return None
    for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if name not in specs:
            return None
        tables[module, name] = specs[name]
    if any(shape_of(getattr(owner, name))[spec.dim] != spec.total for (owner, name), spec in tables.items()):
        return None
    others: list[Member] = [child for child in children.values() if child not in columns]
    others += module.parameters(recurse=False)
    settings = {(module, name): spec.sizes for name, spec in counts.items() if hasattr(module, name)}
    return Mixer(module, columns, row, features, list(columns), others, settings, tables)
