"""Defines the options of `hf-autotp check`, and words its answer."""

from pathlib import Path
from typing import Annotated

import typer

_EXIT_CODES = {"equal": 0, "different": 1, "refused": 1, "untried": 2}


def check(
    model: Annotated[str, typer.Argument(help="A Hub name, a folder, a config.json, or a model type such as phi3.")],
    tp: Annotated[int, typer.Option(min=2, help="The autotp_size to try.")] = 2,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
    plan: Annotated[
        list[Path] | None, typer.Option(exists=True, dir_okay=False, help="A Python file that calls register_family.")
    ] = None,
) -> None:
    """Train a shrunken copy of a model on CPU ranks and in one process, and say whether the two are equal."""
    from hf_autotp.cli.check_parity import check_parity
    from hf_autotp.sharding.capabilities import describe
    from hf_autotp.sharding.model_configs import ModelSource

    result = check_parity(ModelSource(model, trust_remote_code, plan or ()), tp)
    if (log := result.log) is not None:
        typer.echo(f"equal: at TP {tp}, the losses, gradient norms and saved weights are those of one process.")
        typer.echo(f"  a rank holds at most {result.held_part:.0%} of the shrunken copy")
        typer.echo(f"  it keeps {result.kept_part:.0%} of the activations that one process does")
        for line in (describe(log.capabilities, log.fused_ops), *log.remarks):
            typer.echo(f"  {line}")
    else:
        typer.echo(f"{result.outcome}: {result.reason.removesuffix('.')}.")
    raise typer.Exit(_EXIT_CODES[result.outcome.name])
