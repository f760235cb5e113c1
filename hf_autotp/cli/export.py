"""Defines the options of `hf-autotp export`."""

from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

import typer

from hf_autotp.weights import DEFAULT_SHARD_SIZE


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
    merge: Annotated[bool, typer.Option("--merge", help="Merge a PEFT adapter into its base model.")] = False,
    base: Annotated[str | None, typer.Option(help="For --merge: the base, if not the one the adapter names.")] = None,
    unquantized: Annotated[
        bool, typer.Option("--unquantized", help="For --merge: take the original base, not the 4-bit one trained on.")
    ] = False,
) -> None:
    """Turn a checkpoint into plain weights for from_pretrained, in one process and with no GPU."""
    if base is not None and not merge:
        raise typer.BadParameter("it has a meaning only with --merge.", param_hint="--base")
    if unquantized and not merge:
        raise typer.BadParameter("it has a meaning only with --merge.", param_hint="--unquantized")
    import torch

    from hf_autotp.checkpoint.export import export as export_checkpoint
    from hf_autotp.checkpoint.export import export_merged

    torch_dtype = getattr(torch, dtype) if dtype else None
    try:
        if merge:
            merged_into = export_merged(checkpoint, out, base, torch_dtype, max_shard_size, unquantized)
            typer.echo(f"Merged the adapter into {merged_into}.")
        else:
            export_checkpoint(checkpoint, out, torch_dtype, max_shard_size)
    except (ValueError, OSError, ImportError) as error:
        typer.echo(f"Cannot export {checkpoint}: {str(error).removesuffix('.')}.", err=True)
        raise typer.Exit(1) from None
    typer.echo(f"Wrote the model to {out}.")
