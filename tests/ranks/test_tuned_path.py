"""What the tuned path saves, seen in the tensors that autograd keeps and the operations that run."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import transformers
from cases import (
    Case,
    assert_equals_one_process,
    assert_same_run,
    make_model,
    make_rows,
    make_trainer,
    pad_rows,
    train,
    with_lora,
    zero,
    zero3,
)
from operations import Calls, Recorder, nodes_behind
from overlapping import overlapping
from releases import enable_checkpointing
from torch.nn.modules.module import register_module_forward_hook

from hf_autotp.kernels import plain
from hf_autotp.kernels.choice import kernels_for


def prepared(folder, tp, checkpointing=False, adapt=lambda model: model, **changes):
    trainer = make_trainer(Case(lambda: adapt(make_model("mistral", sliding_window=None, **changes))), folder, tp)
    if checkpointing:
        enable_checkpointing(trainer.model)
    trainer.model.train()
    return trainer, pad_rows(make_rows(3, lengths=(171,)))


def bytes_kept_by_a_layer(folder, tp, checkpointing=False, **options):
    def kept(layers):
        trainer, batch = prepared(folder, tp, checkpointing, num_hidden_layers=layers, intermediate_size=48, **options)
        weights = {weight.untyped_storage().data_ptr() for weight in trainer.model.parameters()}
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = trainer.compute_loss(trainer.model, batch)
        assert loss.requires_grad
        return sum(size for address, size in storages.items() if address not in weights)

    return kept(3) - kept(2)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.covering
def test_a_layers_activations_fall_with_one_over_tp(ranks, checkpointing, tmp_path):
    whole = bytes_kept_by_a_layer(tmp_path, None, checkpointing)
    for kept in ranks.run(bytes_kept_by_a_layer, tmp_path, ranks.tp, checkpointing):
        assert 0 < kept <= 1.01 * whole / ranks.tp  # 1%: the padding of 513 tokens


TOKENS, SHARD = 514, 257 * 32  # at TP 2, with one token of padding


def test_a_large_layer_keeps_its_norms_inputs_and_not_their_outputs(tp2, tmp_path):
    def script():
        small = bytes_kept_by_a_layer(tmp_path, 2)
        with overlapping():
            return small - bytes_kept_by_a_layer(tmp_path, 2)

    assert tp2.run(script) == 2 * [2 * SHARD * 4]


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_adapters_keep_only_their_low_rank_outputs(tp2, dropout, tmp_path):
    def script():
        adapted = bytes_kept_by_a_layer(tmp_path, 2, adapt=partial(with_lora, lora_dropout=dropout, r=3))
        return adapted - bytes_kept_by_a_layer(tmp_path, 2)

    for more in tp2.run(script):
        assert more <= (5 * TOKENS + 2 * TOKENS // 2) * 3 * 4  # five columns' on all tokens, and two rows' on a rank's


def record_step(folder, tp, evaluate=False, **changes):
    trainer, batch = prepared(folder, tp, **changes)
    with Recorder() as recorder, patch("hf_autotp.parallel.loss.CHUNK_LOGITS", 128 * 512):
        if evaluate:
            trainer.prediction_step(trainer.model, batch, prediction_loss_only=True)
        else:
            trainer.compute_loss(trainer.model, batch).backward()
    return recorder.collectives, recorder.stored


@pytest.mark.parametrize("evaluate", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_the_loss_holds_only_a_chunk_of_one_ranks_logits(tp2, tied, evaluate, tmp_path):
    for _, shapes in tp2.run(record_step, tmp_path, 2, evaluate, vocab_size=1024, tie_word_embeddings=tied):
        logits = {shape for shape in shapes if {512, 1024} & set(shape) and 32 not in shape}
        assert max(torch.Size(shape).numel() for shape in logits) == 128 * 512


def shapes_in_training(folder, engine):
    case = Case(partial(make_model, "mistral", vocab_size=1024), partial(make_rows, 8), engine=engine, micro_batch=4)
    trainer = make_trainer(case, folder, 2)
    with Recorder() as recorder:
        trainer.train()
    return recorder.stored


@pytest.mark.parametrize("engine", [zero(1), zero(2), zero3()], ids="123")
def test_no_zero_stage_holds_whole_logits(tp2xdp2, engine, tmp_path):
    for shapes in tp2xdp2.run(shapes_in_training, tmp_path, engine):
        assert (4 * 11, 512) in shapes
        assert not shapes & {(4 * 11, 1024), (4, 11, 1024)}


def test_a_layer_communicates_only_at_its_two_blocks(tp2, tmp_path):
    (two, _), (three, _) = (tp2.run(record_step, tmp_path, 2, num_hidden_layers=n)[0] for n in (2, 3))
    # Each block: gather and scatter forward, the same backward, and its input gathered again.
    assert three - two == {"allgather": 6, "reduce_scatter": 4}


def forward_operations(folder, model):
    """Of a training step's forward pass, in a model of two layers."""
    trainer = make_trainer(Case(model), folder, 2)
    trainer.model.train()
    with Recorder() as recorder, Calls() as calls:
        loss = trainer.compute_loss(trainer.model, pad_rows(make_rows(2)))
    return sum(recorder.operations[name] for name in ("mm", "addmm", "addmm_")), calls.counts, nodes_behind(loss)


def test_a_layer_from_files_has_four_matmuls_and_fused_norms(tp2, tmp_path):
    make_model("qwen2").save_pretrained(tmp_path / "model")
    model = partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path / "model")
    matmuls, calls, nodes = tp2.run(forward_operations, tmp_path, model)[0]
    assert (matmuls, calls["rms_norm"], nodes["_GluMlpBackward"]) == (2 * 4 + 1, 2 * 2 + 1, 2)
    assert nodes["_RopeBackward"] == 0  # the queries and keys are rotated where they are made


def test_a_layers_adapters_share_their_matmuls_too(tp2, tmp_path):
    matmuls, _, nodes = tp2.run(forward_operations, tmp_path, lambda: with_lora(make_model("qwen2")))[0]
    assert (matmuls, nodes["_GluMlpBackward"], nodes["_RopeBackward"]) == (2 * 4 * 3 + 1, 2, 0)


def bend_output(module):
    # A factor alone would commute with RoPE.
    module.register_forward_hook(lambda module, args, output: 2 * output.tanh())


def swap_tables(attention):
    def swap(module, args, kwargs):
        return args, {**kwargs, "position_embeddings": kwargs["position_embeddings"][::-1]}

    attention.register_forward_pre_hook(swap, with_kwargs=True)


def double_gradient(attention):
    attention.register_full_backward_pre_hook(lambda module, gradients: (2 * gradients[0], None))


HOOKS = [
    *((name, bend_output) for name in ("mlp.up_proj", "mlp.act_fn", "self_attn.q_proj", "self_attn.k_proj")),
    ("self_attn", swap_tables),
    ("self_attn", double_gradient),
]


@pytest.mark.parametrize(("name", "add_hook"), HOOKS)
def test_a_hook_that_is_added_inside_a_block_takes_effect(tp2, name, add_hook, tmp_path):
    def trainer(library):
        class Hooked(library.Trainer):
            def train(self):
                for layer in self.model.model.layers:
                    add_hook(layer.get_submodule(name))
                return super().train()

        return Hooked

    assert_equals_one_process(tp2, Case(partial(make_model, "qwen2"), trainer=trainer, micro_batch=4), tmp_path)


@pytest.mark.parametrize("ends", [("q_proj", "up_proj"), "act_fn", "lm_head"], ids=str)
def test_a_hook_on_all_modules_reaches_those_that_are_fused(tp2, ends, tmp_path):
    def trainer(library):
        class Hooked(library.Trainer):
            def train(self):
                bent = {module for name, module in self.model.named_modules() if name.endswith(ends)}
                with register_module_forward_hook(lambda module, args, out: 2 * out.tanh() if module in bent else None):
                    return super().train()

        return Hooked

    assert_equals_one_process(tp2, Case(partial(make_model, "qwen2"), trainer=trainer, micro_batch=4), tmp_path)


def with_frozen(*names):
    model = make_model("qwen2")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.endswith(names))
    return model


def test_frozen_weights_between_trained_ones_equal_one_process(tp2xdp2, tmp_path):
    model = partial(with_frozen, "k_proj.weight", "q_proj.bias", "0.mlp.up_proj.weight", "1.mlp.down_proj.weight")
    assert_equals_one_process(tp2xdp2, Case(model, micro_batch=2), tmp_path)


def test_a_gpu_without_triton_gets_the_plain_kernels():
    with patch.dict("sys.modules", {"hf_autotp.kernels.fused": None}), pytest.warns(match="without its fused kernels"):
        assert kernels_for.__wrapped__(torch.device("cuda")) is plain


def test_two_forward_passes_of_other_lengths_before_one_checkpointed_backward(tp4, tmp_path):
    def trainer(library):
        class Paired(library.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                shorter = {key: value[:, :6] for key, value in inputs.items()}
                return model(**inputs).loss + model(**shorter).logits.square().mean()

        return Paired

    case = Case(arguments={"activation_checkpointing": True}, trainer=trainer, micro_batch=8)
    assert_equals_one_process(tp4, case, tmp_path)


def with_head_bias():
    model = make_model()
    model.lm_head.bias = torch.nn.Parameter(torch.randn(len(model.lm_head.weight)))
    return model


def train_in_small_chunks(case, folder, tp):
    """Backward finds the logits of the first chunks kept, and computes the others again."""
    with patch.multiple("hf_autotp.parallel.loss", CHUNK_LOGITS=100, KEPT_LOGITS=300):
        return train(case, folder, tp)


def test_the_loss_in_many_chunks_equals_one_process(tp4, tmp_path):
    case = Case(with_head_bias, micro_batch=4)
    runs = tp4.run(train_in_small_chunks, case, tmp_path / "ranks", 4)
    assert_same_run(runs, train(case, tmp_path / "one"), case.model())


@pytest.mark.parametrize("key", ["input_ids", "labels"])
def test_a_token_outside_the_vocabulary_is_an_error(tp2, key, tmp_path):
    rows = [{**row, key: [*row[key][:-1], 67]} for row in make_rows()]
    for message in tp2.errors(train, Case(data=lambda: rows), tmp_path, 2):
        assert f"{key} has a token outside the model's vocabulary of 67" in message


def with_fused_head():
    model = make_model()

    def forward(input_ids, labels, **kwargs):
        hidden = model.model(input_ids).last_hidden_state
        logits = (hidden[:, :, None] * model.lm_head.weight).sum(-1)  # which the weight's own guard does not see
        return {"loss": logits.logsumexp(-1).mean()}

    model.forward = forward
    return model


def test_a_forward_that_multiplies_by_the_heads_weight_itself_is_refused(tp2, tmp_path):
    for message in tp2.errors(train, Case(with_fused_head), tmp_path, 2):
        assert "did not call lm_head" in message
