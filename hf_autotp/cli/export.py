"""`hf-autotp export`."""

from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

import torch
import typer

from hf_autotp.checkpoint.export import export as export_checkpoint
from hf_autotp.weights.files import DEFAULT_SHARD_SIZE


class Dtype(StrEnum):
    float32 = auto()
    bfloat16 = auto()
    float16 = auto()


def export(
    checkpoint: Annotated[Path, typer.Argument(help="A checkpoint folder, of hf_autotp or of the stock Trainer.")],
    out: Annotated[Path, typer.Argument(help="The folder for the model. A model that it holds is replaced.")],
    dtype: Annotated[
        Dtype | None, typer.Option(help="By default, the type trained in. float32 gives ZeRO's master weights.")
    ] = None,
    max_shard_size: Annotated[str, typer.Option(help="The size limit of each weights file.")] = DEFAULT_SHARD_SIZE,
) -> None:
    """Turn a checkpoint into plain weights for from_pretrained, in one process and with no GPU."""
    try:
        export_checkpoint(checkpoint, out, getattr(torch, dtype) if dtype else None, max_shard_size)
    except (ValueError, OSError) as error:
        typer.echo(f"Cannot export {checkpoint}: {str(error).removesuffix('.')}.", err=True)
        raise typer.Exit(1) from None
    typer.echo(f"Wrote the model to {out}.")
