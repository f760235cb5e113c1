"""Models from `from_pretrained`, which turns the Hub's kernels on. Stand-ins for the CPU take those kernels' place."""

import inspect
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import kernels
import pytest
import torch
from cases import Case, assert_same_run, make_model, make_rows, make_trainer, pad_rows, train
from operations import nodes_behind
from releases import needs_default_kernels
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5MLP

from hf_autotp.parallel.layer import shardings_of

# Widths that the convolution's kernel takes in one process. A rank's projections are no multiple of 8 wide.
SIZES = {
    "granite4": {"mamba_d_state": 4},
    "qwen3.5": {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_value_head_dim": 8},
}


class Repository:
    """Serves `forward` as the kernel of any layer or function."""

    def __init__(self, forward, replaced):
        self.forward, self.replaced = forward, replaced

    def load(self):
        def forward(module, *args, **kwargs):
            return self.forward(module, *args, **kwargs)

        forward.__signature__ = inspect.signature(self.replaced.forward)
        return type("Kernel", (torch.nn.Module,), {"forward": forward})


@contextmanager
def hub_with(family, **forwards):
    """Gives the Hub a kernel for each named layer or function of the family."""
    modules = list(make_model(family).modules())
    functions = [function for module in modules for function in getattr(module, "_kernel_funcs", {}).values()]
    kinds = {getattr(each, "kernel_layer_name", None): type(each) for each in (*modules, *functions)}
    with kernels.use_kernel_mapping({name: {"cpu": Repository(run, kinds[name])} for name, run in forwards.items()}):
        yield


def as_written(module, *args, **kwargs):
    return type(module).forward(module, *args, **kwargs)


def convolution(function, hidden, *args, **kwargs):
    """Makes causal-conv1d's demand on the strides. Its result is another than PyTorch's, so that its use shows."""
    if hidden.stride(1) == 1 and (hidden.stride(0) % 8 or hidden.stride(2) % 8):
        raise RuntimeError(f"The strides {hidden.stride()} are no multiples of 8.")
    return 2 * as_written(function, hidden, *args, **kwargs)


def recurrence(function, *args, **kwargs):
    result = as_written(function, *args, **kwargs)
    return (result[0].flip(-1), *result[1:]) if isinstance(result, tuple) else result.flip(-1)


def whole_mixer(function, projections, *args, **kwargs):
    """Fails on a rank's part of the projections, and otherwise leaves the work to the other kernels."""
    assert projections.size(-1) == 144


def whole_delta_net(mixer, *args, **kwargs):
    assert not shardings_of(mixer)
    return as_written(mixer, *args, **kwargs)


def whole_mlp(mlp, hidden):
    return (mlp.act_fn(hidden @ mlp.gate_proj.weight.T) * (hidden @ mlp.up_proj.weight.T)) @ mlp.down_proj.weight.T


def saved_case(family, folder, **changes):
    make_model(family, **SIZES.get(family, {}), **changes).save_pretrained(folder / "model")
    return Case(partial(AutoModelForCausalLM.from_pretrained, folder / "model"), partial(make_rows, 16), micro_batch=4)


def train_with(family, forwards, *arguments):
    with hub_with(family, **forwards):
        return train(*arguments)


@pytest.mark.parametrize(
    ("family", "forwards", "layout"),
    [
        ("qwen3.5", {"causal_conv1d_fn": convolution}, "dp2"),
        ("qwen3.5", {"causal_conv1d_fn": convolution, "Qwen3_5GatedDeltaNet": whole_delta_net}, "tp2"),
        ("qwen3.5", {"chunk_gated_delta_rule": recurrence}, "dp2"),
        ("qwen3.5", {"chunk_gated_delta_rule": recurrence}, "tp2"),
        ("granite4", {"causal_conv1d_fn": convolution, "mamba_split_conv1d_scan_combined": whole_mixer}, "tp2"),
        ("granite4", {"mamba_chunk_scan_combined": recurrence}, "tp2"),
        ("lfm2", {"causal_conv1d_fn": convolution}, "tp2"),
    ],
)
@needs_default_kernels
def test_a_mixer_keeps_the_kernels_of_its_convolution_and_its_recurrence(layouts, family, forwards, layout, tmp_path):
    case, ranks = saved_case(family, tmp_path), layouts[layout]
    runs = ranks.run(train_with, family, forwards, case, tmp_path / "ranks", ranks.tp)
    reference = train_with(family, forwards, case, tmp_path / "one")

    assert_same_run(runs, reference, case.model())
    without_kernels = train(case, tmp_path / "plain")
    with pytest.raises(AssertionError):
        assert_same_run([without_kernels], reference, case.model())


def test_a_kernel_for_a_whole_block_does_not_skip_its_sharded_layers(tp2, tmp_path):
    case = saved_case("qwen3.5", tmp_path, hidden_act="relu")  # so that no fused op has its place

    def script(folder, tp=None):
        with patch.object(Qwen3_5MLP, "kernel_layer_name", "MLP", create=True):
            return train_with("qwen3.5", {"MLP": whole_mlp}, case, folder, tp)

    assert_same_run(tp2.run(script, tmp_path / "ranks", 2), script(tmp_path / "one"), case.model())


@pytest.mark.parametrize(("family", "layout", "node"), [("qwen3", "dp2", "_GluLinear"), ("qwen3.5", "tp2", "_GluMlp")])
def test_an_mlp_is_fused_where_the_hub_has_a_kernel_for_its_activation(layouts, family, layout, node, tmp_path):
    case, ranks = saved_case(family, tmp_path), layouts[layout]

    def script(tp):
        with hub_with(family, SiLU=as_written):
            model = make_trainer(case, tmp_path, tp).model
            losses = [model.train(mode)(**pad_rows(make_rows(2))).loss for mode in (False, True, False)]
        return [nodes_behind(loss)[f"{node}Backward"] for loss in losses]

    assert ranks.run(script, ranks.tp) == [[2, 2, 2]] * 2
