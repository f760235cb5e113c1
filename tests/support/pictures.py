"""Batches with pictures, in the form that each family's processor gives. A picture follows from its row's tokens."""

from itertools import product

import torch
from cases import pad_rows
from models import IMAGE_TOKEN

PATCH = 2


def picture_of(row, height, width):
    """Returns [3, height, width] of waves, for sides that count patches."""
    y, x = torch.arange(height * PATCH)[:, None], torch.arange(width * PATCH)
    return torch.stack(
        [(0.1 * token * (x + 3 * y + channel)).sin() for channel, token in enumerate(row["input_ids"][:3])]
    )


def patches_of(picture):
    """Returns [rows of patches, columns of patches, 3, PATCH, PATCH]."""
    return picture.unfold(1, PATCH, PATCH).unfold(2, PATCH, PATCH).permute(1, 2, 0, 3, 4)


def whole(pictures):
    return {"pixel_values": torch.stack(pictures)}


def pixtral(pictures):
    padded = [torch.nn.functional.pad(each, (0, 4 * PATCH - each.size(2))) for each in pictures]
    return {**whole(padded), "image_sizes": torch.tensor([each.shape[1:] for each in pictures])}


def qwen(pictures):
    """Each patch is two equal frames, and the four that are merged lie side by side."""
    grids = [patches_of(picture) for picture in pictures]
    merged = [grid.unflatten(0, (-1, 2)).unflatten(2, (-1, 2)).transpose(1, 2).flatten(0, 3) for grid in grids]
    frames = torch.cat(merged)[:, :, None].repeat(1, 1, 2, 1, 1)
    return {"pixel_values": frames.flatten(1), "image_grid_thw": torch.tensor([[1, *grid.shape[:2]] for grid in grids])}


def gemma4(pictures):
    values, places = torch.zeros(len(pictures), 16, 3 * PATCH**2), torch.full((len(pictures), 16, 2), -1)
    for index, grid in enumerate(map(patches_of, pictures)):
        for at, (y, x) in enumerate(product(range(grid.size(0)), range(grid.size(1)))):
            values[index, at], places[index, at] = grid[y, x].permute(1, 2, 0).flatten(), torch.tensor([x, y])
    return {"pixel_values": values, "image_position_ids": places}


# The sides that pictures may have, the patches that make one token, the pixels' form, and the tokens' types' name.
FORMS = {
    "llava": ([(2, 2)], 4, whole, None),
    "mistral3": ([(4, 4), (4, 2)], 4, pixtral, None),
    "gemma3 with pictures": ([(4, 4)], 4, whole, "token_type_ids"),
    "gemma4 with pictures": ([(4, 4), (4, 2)], 4, gemma4, "mm_token_type_ids"),
    "qwen3_vl": ([(4, 4), (2, 6)], 4, qwen, "mm_token_type_ids"),
    "qwen3_vl_moe": ([(4, 4), (2, 6)], 4, qwen, "mm_token_type_ids"),
    "qwen3.5 with pictures": ([(4, 4), (2, 6)], 4, qwen, "mm_token_type_ids"),
}


def with_pictures(name, rows):
    """Collates rows of which about three in four have a picture after their first token."""
    all_sides, merged, form, types = FORMS[name]
    pictures, lengthened = [], []
    for row in rows:
        ids, labels, tokens = row["input_ids"], row["labels"], 0
        if ids[0] % 4:
            height, width = all_sides[ids[1] % len(all_sides)]
            pictures.append(picture_of(row, height, width))
            tokens = height * width // merged
        lengthened.append(
            {
                "input_ids": [ids[0], *[IMAGE_TOKEN] * tokens, *ids[1:]],
                "labels": [labels[0], *[-100] * tokens, *labels[1:]],
            }
        )
    batch = pad_rows(lengthened)
    if types is not None:
        batch[types] = (batch["input_ids"] == IMAGE_TOKEN).long()
    return batch | (form(pictures) if pictures else {})
