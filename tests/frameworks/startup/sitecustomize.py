"""Runs first in each process of a framework, with or without hf_autotp, and notes what a rank reads of the weights."""

import gc
import json
import os
from math import prod
from pathlib import Path

import wrapt

gc.set_threshold(100_000)


def note(kind, value):
    with Path(os.environ["PROBE_FOLDER"], f"rank-{os.environ.get('RANK', 0)}.jsonl").open("a") as file:
        print(json.dumps([kind, value]), file=file)


@wrapt.when_imported("axolotl.train")
def seed(module):
    """axolotl draws the adapters, and estimates a packed epoch, before it sets any seed."""
    module.torch.manual_seed(int(os.environ.get("RANK", 0)))


@wrapt.when_imported("axolotl.core.trainers.base")
def weigh_micro_batches_by_their_tokens(module):
    """With accumulation, axolotl alone takes the mean of the micro-batches' means, and not that of the batch."""

    @wrapt.patch_function_wrapper(module, "AxolotlTrainer.__init__")
    def _(function, trainer, args, kwargs):
        function(*args, **kwargs)
        if "RANK" not in os.environ and trainer.args.gradient_accumulation_steps > 1:
            trainer.model_accepts_loss_kwargs = True


@wrapt.when_imported("axolotl.train")
def train_without_fla(module):
    """axolotl installs it, and it needs a GPU. The dry run comes before this, and has to see to itself."""

    @wrapt.patch_function_wrapper(module, "execute_training")
    def _(function, instance, args, kwargs):
        module.transformers.integrations.hub_kernels.is_torchdynamo_exporting = lambda: True
        return function(*args, **kwargs)


@wrapt.when_imported("axolotl.utils.environment")
def skip_asking_the_gpus(module):
    module.check_cuda_p2p_support = lambda: True


@wrapt.when_imported("swift.arguments.sft_args")
def pack_without_flash_attention(module):
    """That needs a GPU. SDPA keeps packed rows apart too, by their positions."""
    module.SftArguments._check_padding_free = lambda args: setattr(args, "padding_free", args.packing)


@wrapt.when_imported("transformers.modeling_utils")
def note_device_maps(module):
    @wrapt.patch_function_wrapper(module, "get_hf_quantizer")  # the next step after the device map is settled
    def _(function, instance, args, kwargs):
        note("device map", str(args[2]))
        return function(*args, **kwargs)


@wrapt.when_imported("hf_autotp.engine.placement")
def note_reads(module):
    @wrapt.patch_function_wrapper(module, "Placer.__init__")
    def _(function, instance, args, kwargs):
        loaded = (name for name, weight in args[0].named_parameters() if not module.is_unread(weight))
        note("loaded", [name for name in loaded if "lora_" not in name])
        return function(*args, **kwargs)

    @wrapt.patch_function_wrapper(module.Values, "read")
    def _(function, instance, args, kwargs):
        values = function(*args, **kwargs)
        note("read", prod(values.shape))
        return values

    @wrapt.patch_function_wrapper(module.Values, "read_into")
    def _(function, instance, args, kwargs):
        note("read", prod(args[0].shape))
        return function(*args, **kwargs)


@wrapt.when_imported("hf_autotp.parallel.replay")
def note_replays(module):
    @wrapt.patch_function_wrapper(module._Call, "unpack")
    def _(function, instance, args, kwargs):
        if isinstance(args[0], module.Offloaded):
            note("offloaded", True)
        return function(*args, **kwargs)

    @wrapt.patch_function_wrapper(module._Call, "_recall")
    def _(function, instance, args, kwargs):
        note("attention recalled", True)
        return function(*args, **kwargs)


@wrapt.when_imported("hf_autotp.checkpoint.snapshot")
def note_background_writes(module):
    @wrapt.patch_function_wrapper(module.Snapshot, "write")
    def _(function, instance, args, kwargs):
        note("written in the background", True)
        return function(*args, **kwargs)
