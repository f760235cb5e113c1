"""The `hf-autotp` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

from typing import Annotated

import typer

from hf_autotp.cli.check import check
from hf_autotp.cli.doctor import doctor
from hf_autotp.cli.export import export
from hf_autotp.cli.plan import plan

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(plan)
app.command()(doctor)
app.command()(check)
app.command()(export)


@app.callback()
def main(local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0) -> None:
    """Tools for tensor-parallel training with the HuggingFace Trainer."""
    # DeepSpeed's launcher puts --local_rank before the subcommand, and sets LOCAL_RANK too.
