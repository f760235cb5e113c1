"""Describes the package's public interface as plain data. Run as a script, it prints that of the installed release."""

import dataclasses
import inspect
import json
from importlib import import_module

import transformers
import typer

import hf_autotp
from hf_autotp.cli import app

ENGINE_METHODS = """backward compute_loss forward load_checkpoint prepare_loader save_16bit_model save_checkpoint
    save_model step"""
OWN_ARGUMENTS = "autotp_size", "autotp_check", "autotp_seq_len", "max_shard_size"


def parameters(function):
    """Each parameter's name, kind and default, in order."""

    def default(parameter):
        return "required" if parameter.default is parameter.empty else repr(parameter.default)

    return [f"{p.name}: {p.kind.description}, {default(p)}" for p in inspect.signature(function).parameters.values()]


def exported():
    for module in map(import_module, ("hf_autotp", "hf_autotp.callbacks", "hf_autotp.trl")):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def describe_class(kind):
    """The other libraries' classes that it is one of, and the parameters that are ours."""
    bases = (base for base in kind.__mro__ if base.__module__.startswith(("transformers", "trl", "builtins")))
    description = {"bases": [base.__name__ for base in bases]}
    if dataclasses.is_dataclass(kind):
        description["fields"] = {f.name: repr(f.default) for f in dataclasses.fields(kind) if f.name in OWN_ARGUMENTS}
    elif issubclass(kind, transformers.TrainerCallback):
        description["parameters"] = parameters(kind)
    return description


def describe_command(command):
    def default(parameter):
        return "required" if parameter.required else repr(parameter.default)

    return {
        "arguments": [p.name for p in command.params if p.param_type_name == "argument"],
        "flags": {flag: default(p) for p in command.params for flag in p.opts if p.param_type_name == "option"},
    }


def describe_report():
    config = transformers.LlamaConfig(num_hidden_layers=1)
    report = hf_autotp.plan_layouts(config, gpus=2, gpu_memory=80, seq_len=8)
    best = report.recommended
    parts = {"report": report, "job": report.job, "hardware": report.hardware, "estimate": best, "choice": best.choice}
    return {
        **{name: {"names": [field.name for field in dataclasses.fields(part)]} for name, part in parts.items()},
        "memory": {"names": [*best.memory._fields, "total"]},
        "as_dict": {"names": list(report.as_dict())},
        "as_dict of a layout": {"names": list(report.as_dict()["recommended"])},
        **{name: {"parameters": parameters(getattr(report, name))} for name in ("deepspeed_config", "launch_command")},
    }


def describe():
    interface = {}
    for name, value in exported():
        interface[name] = describe_class(value) if inspect.isclass(value) else {"parameters": parameters(value)}
    engine = import_module("hf_autotp.loop.engine").Engine
    interface["engine"] = {"names": [name for name in ("is_main_process", "step_loss") if hasattr(engine, name)]}
    for name in ENGINE_METHODS.split():
        interface[f"engine.{name}"] = {"parameters": parameters(getattr(engine, name))}
    for name, command in typer.main.get_command(app).commands.items():
        interface[f"hf-autotp {name}"] = describe_command(command)
    return interface | {f"plan_layouts: {name}": part for name, part in describe_report().items()}


if __name__ == "__main__":
    print(json.dumps(describe(), indent=2))
