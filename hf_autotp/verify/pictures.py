"""Puts pictures into a tiny vision-language model's batch, so that the dry run reaches what only they reach."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any

import torch
from torch import Tensor

_PICTURES, _SIDE = 2, 2  # a picture of patches becomes _SIDE x _SIDE tokens
_MOST_PATCHES = 32  # on a side of a whole picture
_CHANNELS = 3


def with_pictures(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns a batch with a picture in its first rows, or as it is if the model takes none that we can make."""
    token = getattr(model.config, "image_token_id", None)
    if token is None or not hasattr(model.config, "vision_config") or "input_ids" not in inputs:
        return inputs
    accepted = set(inspect.signature(model.forward).parameters)
    for pictures in _pictures_for(model.config, accepted):
        with suppress(Exception), torch.no_grad():  # an architecture's own code, on a form that it may not take
            batch = _with_placeholders(inputs, token, _tokens_of_a_picture(model, pictures)) | pictures
            for name in accepted & {"mm_token_type_ids", "token_type_ids"}:
                batch[name] = (batch["input_ids"] == token).long()
            model(**batch)
            return batch
    return inputs


def _pictures_for(config: Any, accepted: set[str]) -> Iterator[dict[str, Tensor]]:
    """Yields random pictures in each form that the model's arguments suggest."""
    vision = config.vision_config
    patch, size = _number(vision, "patch_size"), _number(vision, "image_size")
    side = _number(vision, "spatial_merge_size", "merge_size", "pooling_kernel_size") * _SIDE  # in patches
    values = _CHANNELS * patch * patch  # of a patch
    if "image_grid_thw" in accepted:  # all patches in one list, as in Qwen-VL
        grid, patches = torch.tensor([[1, side, side]] * _PICTURES), _PICTURES * side**2
        frames = _number(vision, "temporal_patch_size", "patch_temporal")
        for shape in (patches, frames * values), (patches, values), (patches, _CHANNELS, patch, patch):
            yield {"pixel_values": torch.randn(shape), "image_grid_thw": grid}
    elif "image_position_ids" in accepted:  # each patch with its place, as in Gemma 4
        for count, width in (side, values), (_SIDE, values * (side // _SIDE) ** 2):
            places = torch.cartesian_prod(torch.arange(count), torch.arange(count)).flip(1).repeat(_PICTURES, 1, 1)
            yield {"pixel_values": torch.rand(_PICTURES, count**2, width), "image_position_ids": places}
    elif "spatial_shapes" in accepted:  # as in SigLIP 2
        side = _number(config, "downsample_factor") * _SIDE
        mask, shapes = torch.ones(_PICTURES, side**2, dtype=torch.long), torch.tensor([[side, side]] * _PICTURES)
        pixels = torch.randn(_PICTURES, side**2, values)
        yield {"pixel_values": pixels, "spatial_shapes": shapes, "pixel_attention_mask": mask}
    elif 1 < size // patch <= _MOST_PATCHES:  # whole pictures, or their tiles
        sizes = {"image_sizes": torch.tensor([[size, size]] * _PICTURES)}
        for tiles, more in product([(), (1,), (2,)], [sizes, {}] if "image_sizes" in accepted else [{}]):
            yield {"pixel_values": torch.randn(_PICTURES, *tiles, _CHANNELS, size, size), **more}


def _number(config: Any, *names: str) -> int:
    """Returns the first of these settings that the config has, or its first side, or else 1."""
    values = (getattr(config, name, None) for name in names)
    numbers = (value[0] if isinstance(value, list | tuple) else value for value in values)
    return next((number for number in numbers if isinstance(number, int)), 1)


def _tokens_of_a_picture(model: Any, pictures: dict[str, Tensor]) -> int:
    owner = model if hasattr(model, "get_image_features") else model.base_model
    features = owner.get_image_features(**pictures, return_dict=True).pooler_output
    parts = [features] if isinstance(features, Tensor) else features
    return sum(part.shape[:-1].numel() for part in parts) // _PICTURES


def _with_placeholders(inputs: dict[str, Tensor], token: int, count: int) -> dict[str, Tensor]:
    """Adds `count` tokens after each row's second: a picture's in the first rows, and text in the others."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    added = ids[:, :1].repeat(1, count)
    added[:_PICTURES] = token
    return inputs | {
        "input_ids": torch.cat([ids[:, :2], added, ids[:, 2:]], 1),
        "attention_mask": torch.cat([torch.ones_like(added), mask], 1),
    }
