"""Makes the config of a tiny model of the same architecture, on which a sharding can be tried.

It keeps what a sharding depends on: the kinds of layer, the grouping of heads, and whether the ranks' shards are even.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from itertools import product
from math import ceil
from typing import Any

from transformers import PreTrainedConfig

from hf_autotp.sharding.experts import FEWEST_DEALT
from hf_autotp.sharding.model_configs import parts_of, text_config_of

VOCABULARY = 131  # no TP size divides it
PLAIN_TOKENS = range(3, 100)  # special tokens are moved above these

_FEWEST_HEADS = 4
_PATCHES = 4  # on a side of a picture
_LAYERS = r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(en|de)coder_layers|depth|num_blocks"
_HEADS = r"(num_)?((en|de)coder_)?attention_heads|num_heads|n_heads?"
_KEY_VALUE_HEADS = r"num_key_value_heads|num_kv_heads|kv_n_heads"
_HEAD_SIZES = r".*head_dim|head_size|d_head|dim_head|d_kv|kv_channels|rotary_dim|.*_lora_rank"
_WIDTHS = r".*(hidden_size|embedding_size|_dim|_width|_embd|d_model|_dims)"
_FEATURES = r".*intermediate.*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|n_inner|d_inner|hidden_dim|mlp_dim"
_EXPERTS = r"num_(local_)?experts|n_routed_experts|moe_num_experts|zero_expert_num"
_LAYER_LIMITS = {r"first_k_dense_replace|num_dense_layers": 1}
_LIMITS = {
    r"num_experts_per_tok(en)?|moe_k|moe_topk|moe_top_k|top_k_experts|n_group|num_expert_group": 2,
    r"topk_group|index_num_heads": 1,
    r".*vocab_size.*|n_words": VOCABULARY,
    r"sliding_window|window_size|attention_chunk_size|index_topk": 8,
    r".*chunk_size|.*d_state|.*state_size": 16,
    r"max_position_embeddings|n_positions|max_seq_len|max_(source|target)_positions": 128,
    r"num_nextn_predict_layers|use_cache|.*dropout.*|.*pdrop|.*layerdrop|.*jitter.*|drop_path.*": 0,
}


def shrunken_configs(config: PreTrainedConfig, tp_size: int) -> Iterator[PreTrainedConfig]:
    """Yields configs from the smallest to the most cautious, since one may tie its sizes together in its own way."""
    choices = _first_of_each_kind, _first_layers, _all_layers
    for head_divisor, choose_layers in (*product((4, 1), choices), (None, _first_of_each_kind)):
        small = deepcopy(config)
        widths: dict[int, int] = {}
        text = text_config_of(small)
        for part in sorted(parts_of(small), key=lambda part: part is not text):
            with _layers_settings_as_list(part):
                _shorten(part, choose_layers)
                if head_divisor is not None:
                    _narrow(part, tp_size, head_divisor, widths)
            _limit(part, _LIMITS | {_EXPERTS: FEWEST_DEALT * max(tp_size, 2), "index_n_heads": 2 * tp_size})
            _set_vocabulary(part)
            if hasattr(part, "output_router_logits") and getattr(part, "num_local_experts", None) != 0:
                part.output_router_logits = True  # which adds the auxiliary loss
            vars(part).pop("quantization_config", None)
        if head_divisor is not None and isinstance(getattr(small, "vision_config", None), PreTrainedConfig):
            _shrink_pictures(small, config)
        yield small


def _shrink_pictures(config: Any, original: Any) -> None:
    """Makes a picture a few patches wide, and fits the tower to the layers and the width that are left."""
    vision, width = config.vision_config, getattr(text_config_of(config), "hidden_size", None)
    patch, size = getattr(vision, "patch_size", None), getattr(vision, "image_size", None)
    patches = _PATCHES * max(_numbers(config, "scale_factor").values(), default=1)
    if isinstance(patch, int) and isinstance(size, int):
        vision.image_size = patches * patch
    elif isinstance(patch, list | tuple) and isinstance(size, list | tuple):
        vision.image_size = type(size)(patches * each for each in patch)
    _limit(config, {"mm_tokens_per_image": _PATCHES})
    if hasattr(config, "image_grid_pinpoints"):
        config.image_grid_pinpoints = [[vision.image_size] * 2]
    if _numbers(vision, "window_size") and _numbers(vision, "spatial_merge_size"):  # it counts pixels
        vision.window_size = original.vision_config.window_size
    if _numbers(vision, "embed_dim") and _numbers(vision, "num_heads"):  # whose hidden_size is that of its output
        vision.embed_dim, vision.hidden_size = 16 * vision.num_heads, width
    if _numbers(vision, "out_hidden_size") and not _numbers(config, "projector_hidden_size"):
        vision.out_hidden_size = width
    if _numbers(config, "out_hidden_size") and _numbers(vision, "merge_size"):  # of the patches that are merged
        config.out_hidden_size = vision.hidden_size * vision.merge_size**2
    if getattr(vision, "deepstack_visual_indexes", None):
        vision.deepstack_visual_indexes = [0]


@contextmanager
def _layers_settings_as_list(config: PreTrainedConfig) -> Iterator[None]:
    """Shows the settings in which single layers differ as one more list that has an entry for each layer."""
    given = {int(layer): own for layer, own in (config.to_dict().get("per_layer_config") or {}).items()}
    config.per_layer_config = None
    config.own_settings = [given.get(layer, {}) for layer in range(config.num_hidden_layers)] if given else []
    yield
    if given := {layer: own for layer, own in enumerate(vars(config).pop("own_settings")) if own}:
        config.per_layer_config = given


def _numbers(config: PreTrainedConfig, pattern: str) -> dict[str, Any]:
    found = ((key, value) for key, value in vars(config).items() if re.fullmatch(pattern, key))
    return {key: value for key, value in found if isinstance(value, int | float) and value > 0}


def _limit(config: PreTrainedConfig, limits: Mapping[str, int]) -> None:
    for pattern, most in limits.items():
        vars(config).update({key: min(value, type(value)(most)) for key, value in _numbers(config, pattern).items()})


def _first_of_each_kind(kinds: list[str]) -> list[int]:
    return sorted({*map(kinds.index, kinds)}) if len(set(kinds)) > 1 else _all_layers(kinds)[:2]


def _first_layers(kinds: list[str]) -> list[int]:
    """Keeps the first layers of a config that refers to them by number. Through a deep model, rounding would grow."""
    return _all_layers(kinds)[:12]


def _all_layers(kinds: list[str]) -> list[int]:
    return list(range(len(kinds)))


def _shorten(config: PreTrainedConfig, choose_layers: Callable[[list[str]], list[int]]) -> None:
    sequences = {name: each for name, each in vars(config).items() if isinstance(each, list | tuple)}
    for key, count in _numbers(config, _LAYERS).items():
        of_numbers = {name: each for name, each in sequences.items() if _lists_layer_numbers(name, each, count)}
        by_layer = {name: each for name, each in sequences.items() if len(each) == count and name not in of_numbers}
        kept = choose_layers([repr([each[layer] for each in by_layer.values()]) for layer in range(count)])
        if len(kept) < count and _numbers(config, "num_kv_shared_layers"):  # the last read the first's keys and values
            config.num_kv_shared_layers, kept = len(kept), kept * 2
        vars(config).update({name: type(each)(each[layer] for layer in kept) for name, each in by_layer.items()})
        vars(config).update({name: [layer for layer in each if layer < len(kept)] for name, each in of_numbers.items()})
        vars(config)[key] = len(kept)
    _limit(config, _LAYER_LIMITS)


def _lists_layer_numbers(name: str, values: Sequence[Any], count: int) -> bool:
    """Tells a list of layer numbers from one that has a value for each layer."""
    is_named_so = re.search("layers$|layer_(ids|indices)$|_idxs$", name) is not None
    return is_named_so and list(values) == [layer for layer in range(count) if layer in values]


def _narrow(config: PreTrainedConfig, tp_size: int, head_divisor: int, widths: dict[int, int]) -> None:
    """Makes a config's widths small.

    `widths` gathers each old hidden size with its new one, for the keys that must equal one.
    """
    changes: dict[str, Any] = {}
    if isinstance(width := getattr(config, "hidden_size", None), int):
        changes, new_width = _smaller_heads(config, width, tp_size, head_divisor)
        widths.setdefault(width, new_width)
        widths.setdefault(2 * width, 2 * widths[width])
        changes |= _state_space_heads(config, widths[width], tp_size)
    if widths:
        old = width if isinstance(width, int) else next(iter(widths))
        changes = _fewer_features(config, widths[old] / old, tp_size) | changes
        tied = _numbers(config, _WIDTHS).items()
        changes = {key: widths[size] for key, size in tied if size in widths} | changes
    scales = {key: changes[key] / size for key, size in _numbers(config, ".*").items() if key in changes}
    vars(config).update(changes)
    config.own_settings = [
        own | {key: ceil(own[key] * scales[key]) for key in own.keys() & scales.keys()} for own in config.own_settings
    ]


def _smaller_heads(config: PreTrainedConfig, width: int, tp_size: int, divisor: int) -> tuple[dict[str, int], int]:
    """Returns the changed keys, and the hidden size that goes with them."""
    counts, key_value_counts = _numbers(config, _HEADS), _numbers(config, _KEY_VALUE_HEADS)
    sizes = _numbers(config, _HEAD_SIZES)
    if not (query := max(counts.values(), default=0)):
        return sizes, min(width, 128)
    is_free = width % query or sizes.get("head_dim", width // query) != width // query  # of the heads' sizes
    if any(size % 32 for size in (*sizes.values(), 0 if is_free else width // query)):
        divisor = 1  # a fraction of a head may be rotated, and must stay an even number
    new_query, new_key_value = _fewer_heads(query, min(key_value_counts.values(), default=query), tp_size)
    changes = dict.fromkeys(counts, new_query) | dict.fromkeys(key_value_counts, new_key_value)
    changes |= {key: size // divisor for key, size in sizes.items()}
    return changes, min(width, new_query * (32 if is_free else width // query // divisor))


def _fewer_heads(query: int, key_value: int, tp_size: int) -> tuple[int, int]:
    new_key_value = min(key_value, tp_size * ceil(_FEWEST_HEADS / tp_size) + key_value % tp_size)
    readers = max(2, ceil(max(_FEWEST_HEADS, tp_size) / new_key_value))
    return new_key_value * min(query // key_value, readers), new_key_value


def _state_space_heads(config: PreTrainedConfig, width: int, tp_size: int) -> dict[str, int]:
    """Resizes a state-space layer's heads.

    Together they are as wide as the expanded hidden size, unless the config gives them a width of their own.
    """
    counts = _numbers(config, r"mamba_n_heads|n_mamba_heads")
    if hasattr(config, "expand"):  # a pure state-space model, whose only heads these are
        counts |= _numbers(config, "num_heads")
    expansions = _numbers(config, r"(mamba_)?expand")
    if not (counts and expansions) or _numbers(config, "mamba_d_ssm"):
        return {}
    heads = 2 * max(_numbers(config, r"(mamba_)?n_?groups").values(), default=1)
    while heads < tp_size:
        heads *= 2
    sizes = _numbers(config, r"mamba_d_head|mamba_headdim")
    if "num_heads" in counts:
        sizes |= _numbers(config, "head_dim")
    return dict.fromkeys(counts, heads) | dict.fromkeys(sizes, width * max(expansions.values()) // heads)


def _fewer_features(config: PreTrainedConfig, scale: float, tp_size: int) -> dict[str, Any]:
    def fewer(size: Any) -> Any:
        if isinstance(size, list):
            return list(map(fewer, size))
        return min(size, 16 * max(tp_size, ceil(size * scale / 16))) if type(size) is int else size

    return {key: fewer(size) for key, size in vars(config).items() if re.fullmatch(_FEATURES, key)}


def _set_vocabulary(config: PreTrainedConfig) -> None:
    vars(config).update(dict.fromkeys(_numbers(config, "vocab_size(_per_layer_input)?"), VOCABULARY))
    spares = range(PLAIN_TOKENS.stop, VOCABULARY)
    for offset, key in enumerate(sorted(key for key in vars(config) if re.search("_(token_ids?|index)$", key))):
        value, spare = vars(config)[key], spares[offset % len(spares)]
        if isinstance(value, list) and value:
            vars(config)[key] = [spare]
        elif isinstance(value, int) and value >= (PLAIN_TOKENS.start if "token" in key else VOCABULARY):
            vars(config)[key] = spare
