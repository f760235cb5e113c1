"""Makes batches for a model that takes pictures as Qwen-VL does."""

from math import isqrt
from typing import Any

import torch
from torch import Tensor


def with_a_picture_each(config: Any, patches: int, rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Collates rows of tokens, and starts each with a square picture of so many patches."""
    tower, side = config.vision_config, isqrt(patches)
    ids = torch.stack([row["input_ids"] for row in rows]) % config.vision_start_token_id  # text has no special token
    ids[:, 1 : 1 + patches // tower.spatial_merge_size**2] = config.image_token_id
    values = tower.in_channels * tower.temporal_patch_size * tower.patch_size**2
    return {
        "input_ids": ids,
        "labels": ids,
        "mm_token_type_ids": (ids == config.image_token_id).long(),
        "pixel_values": torch.ones(len(rows) * patches, values, dtype=torch.bfloat16),
        "image_grid_thw": torch.tensor([[1, side, side]] * len(rows)),
    }
