"""What importing the package does, in a new interpreter."""

from commands import output_of, start

IMPORT_CHECK = """
import os, sys
sys.modules["peft"] = sys.modules["trl"] = sys.modules["liger_kernel"] = None
import accelerate, deepspeed, torch, transformers
owners = [transformers.Trainer, transformers.TrainingArguments, accelerate.PartialState, accelerate.Accelerator,
          deepspeed.DeepSpeedEngine, sys.modules["deepspeed.comm.torch"]]
before = [dict(vars(owner)) for owner in owners], dict(os.environ)
from hf_autotp import *
assert before == ([dict(vars(owner)) for owner in owners], dict(os.environ))
assert not torch.distributed.is_initialized()
"""


def test_importing_patches_nothing_and_needs_no_extras():
    output_of(start(["python", "-c", IMPORT_CHECK]))
