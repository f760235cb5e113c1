"""Defines the options of `hf-autotp doctor`."""

from pathlib import Path
from typing import Annotated

import typer


def doctor(
    write: Annotated[Path | None, typer.Option(dir_okay=False, help="A file for the measured rates.")] = None,
    timeout: Annotated[int, typer.Option(min=1, max=86400, help="The seconds that one check may take.")] = 45,
) -> None:
    """Check the versions, the network, the kernels and a tiny run, and measure the rates. Run it under a launcher."""
    try:
        from hf_autotp import _upstream  # noqa: F401  First, so that an unsuitable dependency is named.
        from hf_autotp.doctor.examination import examine
    except ImportError as error:
        typer.echo(f"FAILED  versions: {error}")
        raise typer.Exit(1) from None
    raise typer.Exit(0 if examine(timeout, write) else 1)
