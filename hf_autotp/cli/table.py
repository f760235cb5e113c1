"""Shows the planner's report in a terminal."""

from collections.abc import Iterator
from itertools import accumulate, groupby, pairwise

from rich.console import Console
from rich.table import Table
from rich.text import Text

from hf_autotp.planner.memory import Memory
from hf_autotp.planner.report import Report
from hf_autotp.planner.search import Estimate, best_of, total_memory
from hf_autotp.planner.terms import GIB

_BAR = 24  # characters for a GPU's memory
_COLOURS = dict(zip(Memory._fields, ["blue", "cyan", "magenta", "green", "yellow", "white"], strict=True))
_COLUMNS = "", "TP", "ZeRO", "Batch", "Ckpt", "Offload", "GiB", "Memory", "Host GiB", "Step s", "tokens/s", "Wire"


def show(report: Report, every_layout: bool, config_file: str | None) -> None:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for name in _COLUMNS:
        table.add_column(name, justify="left" if name in ("Offload", "Memory") else "right", no_wrap=True)
    for estimate in report.layouts if every_layout else _best_of_each_kind(report):
        table.add_row(*_cells(estimate, report), style="bold" if estimate is report.recommended else None)
    console = Console(highlight=False)
    console.width = max(console.width, 100)
    console.print(table)
    legend = (Text(f"{name[0]} {name}", colour) for name, colour in _COLOURS.items())
    console.print(Text("\n") + Text("  ").join(legend))
    if any(each.choice.offload_activations for each in report.layouts):
        console.print("+K keeps attention's output  +A offloads activations")
    console.print(
        "* recommended  ! too large. Batch is micro-batch x accumulation; tokens/s are a GPU's.\n"
        "Wire is the part of a step that waits for traffic.\n"
        "ZeRO already divides the optimizer among all GPUs, so TP shrinks only the rest.\n"
    )
    for warning in report.warnings:
        print(f"Warning: {warning}\n")
    if report.recommended is None:
        print("No layout fits. One would with any of these:", *report.remedies, sep="\n  ")
    else:
        print(f"Recommended: {report.recommended.choice}", *_details(report.recommended, report), sep="\n  ")
        print(f"\n{report.launch_command(config_file=config_file)}")


def _details(best: Estimate, report: Report) -> Iterator[str]:
    yield f"A GPU needs {best.memory}."
    yield f"A node needs {best.host_bytes / GIB:,.0f} GiB of host memory."
    if report.job.async_save:
        yield f"Of that, {best.save_buffer_bytes / GIB:.3g} GiB are buffers for checkpoints."
        if best.host_bytes > report.hardware.host_memory * GIB:
            yield "The host has no room for them, so saves would stop training."
    yield f"A step of {report.job.global_batch:,} rows takes about {best.step_seconds:,.2f} s."
    if best.unmeasured:
        yield f"Never measured: {'; '.join(best.unmeasured)}."
    if report.hardware.measured is None:
        yield "`hf-autotp doctor --write FILE` measures your machine's rates, for --rates."
    if report.low_precision.four_bit:
        yield "The script must give load_model a quantization_config=BitsAndBytesConfig(load_in_4bit=True)."


def _best_of_each_kind(report: Report) -> list[Estimate]:
    """Returns for each TP size and ZeRO stage the best layout that fits, or else the smallest."""
    rows = []
    for _, members in groupby(report.layouts, lambda each: (each.choice.tp_size, each.choice.zero_stage)):
        kind = list(members)
        recommended = [each for each in kind if each is report.recommended]
        rows.append(best_of(recommended or kind) or min(kind, key=total_memory))
    return rows


def _cells(estimate: Estimate, report: Report) -> list[str | Text]:
    choice = estimate.choice
    return [
        _mark(estimate, report),
        str(choice.tp_size),
        str(choice.zero_stage),
        f"{choice.micro_batch} x {choice.accumulation}",
        ("yes" if choice.checkpointing else "no") + ("+K" if choice.keep_attention else ""),
        choice.offload + ("+A" if choice.offload_activations else ""),
        f"{estimate.memory.total / GIB:.1f}",
        _bar(estimate.memory, report.hardware.gpu_memory * GIB),
        f"{estimate.host_bytes / GIB:.0f}",
        f"{estimate.step_seconds:,.2f}",
        f"{estimate.tokens_per_second:,.0f}",
        f"{estimate.wire_seconds / estimate.step_seconds:.0%}",
    ]


def _mark(estimate: Estimate, report: Report) -> str:
    if estimate is report.recommended:
        return "*"
    return "" if estimate.fits else "!"


def _bar(memory: Memory, capacity: float) -> Text:
    edges = [round(_BAR * edge / max(capacity, memory.total)) for edge in accumulate(memory, initial=0)]
    parts = zip(_COLOURS.items(), pairwise(edges), strict=True)
    bar = Text("").join(Text(name[0] * (stop - start), f"reverse {colour}") for (name, colour), (start, stop) in parts)
    return bar + Text("." * (_BAR - edges[-1]))
