"""The `hf-autotp` command."""

import typer

from hf_autotp.cli.check import check
from hf_autotp.cli.export import export

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(check)
app.command()(export)


@app.callback()
def main() -> None:
    """Tools for tensor-parallel training with the HuggingFace Trainer."""
