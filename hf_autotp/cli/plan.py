"""Defines the options of `hf-autotp plan`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from hf_autotp.errors import RefusalError
from hf_autotp.planner.machines import Hardware
from hf_autotp.planner.terms import USUAL_LORA_RANK
from hf_autotp.planner.trainers import TRAINERS


def plan(
    model: Annotated[str, typer.Argument(help="A Hub name, a folder, a config.json, or a model type such as phi3.")],
    gpus: Annotated[int, typer.Option(help="On all nodes together.")],
    gpu_memory: Annotated[float, typer.Option(help="GiB of one GPU.")],
    seq_len: Annotated[int, typer.Option(help="The tokens of the longest row.")],
    global_batch: Annotated[int | None, typer.Option(help="The rows of a step. By default one for each GPU.")] = None,
    lora: Annotated[bool, typer.Option("--lora", help="LoRA on all linear layers, in place of full training.")] = False,
    lora_rank: Annotated[int | None, typer.Option(help="It implies --lora, whose rank is otherwise 16.")] = None,
    nodes: Annotated[int, typer.Option(help="The machines that the GPUs are in.")] = 1,
    interconnect: Annotated[str, typer.Option(help="In a node: nvlink, nvlink-pairs, pcie, or GB/s.")] = "nvlink",
    network: Annotated[float, typer.Option(help="A GPU's GB/s between nodes.")] = Hardware.network,
    tflops: Annotated[float, typer.Option(help="A GPU's peak in 16 bits. The default is an H100's.")] = Hardware.tflops,
    host_memory: Annotated[float | None, typer.Option(help="GiB of one node, which limits offload.")] = None,
    write: Annotated[Path | None, typer.Option(dir_okay=False, help="A file for the DeepSpeed config.")] = None,
    every_layout: Annotated[bool, typer.Option("--all", help="List every layout, not the best of each kind.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print every layout as JSON, with memory in bytes.")] = False,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
    quantize: Annotated[str | None, typer.Option(help="4bit, for QLoRA. It implies --lora.")] = None,
    fp8: Annotated[bool, typer.Option("--fp8", help="Wide layers multiply in FP8, as with autotp_fp8.")] = False,
    pairs: Annotated[bool, typer.Option("--pairs", help="Each row is a pair, as in DPO and reward modelling.")] = False,
    frozen: Annotated[list[str] | None, typer.Option(help="A reference, teacher or reward model. Repeatable.")] = None,
    generation_batch: Annotated[int | None, typer.Option(help="The rows that the model generates at a time.")] = None,
    async_save: Annotated[bool, typer.Option("--async-save", help="Count the buffers of autotp_async_save.")] = False,
    trainer: Annotated[str, typer.Option(help=f"One of {', '.join(TRAINERS)}.")] = "trainer",
    optimizer: Annotated[str | None, typer.Option("--optimizer", "--optim", help="Such as adamw_8bit or sgd.")] = None,
    vllm: Annotated[bool, typer.Option("--vllm", help="A server generates, and not the model itself.")] = False,
    completion_len: Annotated[int | None, typer.Option(help="The generated tokens of a row.")] = None,
    patches: Annotated[int, typer.Option(help="Those of a row's pictures, for the vision tower.")] = 0,
    deal_experts: Annotated[bool, typer.Option(help="As autotp_deal_experts.")] = True,
    gpus_per_node: Annotated[int | None, typer.Option(help="In place of --nodes.")] = None,
    rates: Annotated[Path | None, typer.Option(help="The file from `hf-autotp doctor --write`.")] = None,
) -> None:
    """Estimate the memory and speed of each layout from a model's config, and recommend one. It needs no GPU."""
    try:
        with redirect_stdout(sys.stderr):  # where DeepSpeed's log then goes
            from hf_autotp import plan_layouts
            from hf_autotp.cli.table import show

            report = plan_layouts(
                model,
                gpus=gpus,
                gpu_memory=gpu_memory,
                seq_len=seq_len,
                global_batch=global_batch,
                lora_rank=USUAL_LORA_RANK if lora and lora_rank is None else lora_rank,
                nodes=nodes,
                interconnect=interconnect,
                network=network,
                tflops=tflops,
                host_memory=host_memory,
                trust_remote_code=trust_remote_code,
                quantize=quantize,
                fp8=fp8,
                pairs=pairs,
                frozen=frozen or (),
                generation_batch=generation_batch,
                async_save=async_save,
                trainer=trainer,
                optimizer=optimizer,
                vllm=vllm,
                completion_len=completion_len,
                patches=patches,
                deal_experts=deal_experts,
                gpus_per_node=gpus_per_node,
                rates=rates,
            )
        if write is not None and report.recommended is not None:
            write.write_text(json.dumps(report.deepspeed_config(), indent=2) + "\n")
    except (RefusalError, OSError, ImportError) as error:
        typer.echo(f"Cannot plan {model}: {str(error).removesuffix('.')}.", err=True)
        raise typer.Exit(2) from None

    if as_json:
        typer.echo(json.dumps(report.as_dict(), indent=2))
    else:
        show(report, every_layout, config_file=None if write is None else str(write))
    raise typer.Exit(report.recommended is None)
