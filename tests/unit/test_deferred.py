"""Deferred weights, in one process: they act as the real ones do, and stay unread while they can."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from cases import make_model, make_rows, pad_rows, with_lora
from models import MODELS

from hf_autotp import load_model
from hf_autotp.deferred import is_unread, values_of


def unread(model):
    return {name for name, parameter in model.named_parameters() if is_unread(parameter)}


def assert_same_model(ours, theirs):
    assert type(ours) is type(theirs)
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]
    peeked = {name: values_of(tensor) for name, tensor in ours.state_dict().items()}
    torch.testing.assert_close(peeked, theirs.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()), rtol=0, atol=0)


def save_as_bin(model, folder):
    """With tied weights under both names, as older releases of transformers wrote them."""
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


FILES = {
    "one file": lambda model, folder: model.save_pretrained(folder),
    "sharded": lambda model, folder: model.save_pretrained(folder, max_shard_size="10KB"),
    "bin": save_as_bin,
}


@pytest.mark.parametrize("files", FILES)
@pytest.mark.parametrize(
    ("name", "kind"), [("smol", "CausalLM"), ("gpt_neox", "CausalLM"), ("mixtral", "CausalLM"), ("t5", "Seq2SeqLM")]
)
def test_it_is_from_pretrained_with_nothing_read(name, kind, files, tmp_path):
    saved = make_model(name, kind).bfloat16()
    FILES[files](saved, tmp_path)
    ours = load_model(tmp_path, dtype=torch.float32)
    theirs = type(saved).from_pretrained(tmp_path, dtype=torch.float32)

    assert_same_model(ours, theirs)
    assert unread(ours) == {name for name, _ in theirs.named_parameters()}
    batch = pad_rows(make_rows(2))
    for model in (ours, theirs):
        model(**batch).loss.backward()
    gradients = ({name: p.grad for name, p in model.named_parameters()} for model in (ours, theirs))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    assert {type(parameter) for parameter in ours.parameters()} == {torch.nn.Parameter}


@pytest.fixture
def folder(tmp_path):
    make_model("smol").save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"num_labels": 3}, "SequenceClassification"),
        ({"num_labels": 3, "model_class": transformers.AutoModelForTokenClassification}, "TokenClassification"),
    ],
)
def test_a_new_head_is_drawn_as_in_one_process(folder, options, kind):
    torch.manual_seed(4)
    ours = load_model(folder, **options)
    torch.manual_seed(4)
    assert_same_model(ours, getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder, num_labels=3))


def test_peft_wraps_it_without_reading_it(folder):
    settings = {"modules_to_save": ["lm_head"]}
    ours = with_lora(load_model(folder, dtype=torch.bfloat16), **settings)
    assert_same_model(ours, with_lora(make_model("smol").from_pretrained(folder, dtype=torch.bfloat16), **settings))
    assert all("lora_" in name for name in dict(ours.named_parameters()).keys() - unread(ours))


def test_a_saved_adapter_comes_with_its_base_and_is_trainable(folder, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    base.resize_token_embeddings(70)
    with pytest.warns(UserWarning, match="resized"):
        (saved := with_lora(base)).save_pretrained(tmp_path / "adapter")

    ours = load_model(tmp_path / "adapter")
    assert_same_model(ours, saved)
    assert ours.get_nb_trainable_parameters() == saved.get_nb_trainable_parameters()
    assert all(name in unread(ours) for name, _ in ours.named_parameters() if "base_layer" in name)
    assert isinstance(ours, peft.PeftModelForCausalLM)


CASTS = {
    "to a type": lambda model: model.to(torch.float16),
    "by keywords": lambda model: model.to(device="cpu", dtype=torch.bfloat16),
    "there and back": lambda model: model.bfloat16().float(),
    "through a wider type": lambda model: model.half().float().bfloat16(),
}


@pytest.mark.parametrize("cast", CASTS)
def test_a_cast_reads_nothing_and_rounds_as_it_would(folder, cast):
    ours = CASTS[cast](load_model(folder))
    assert_same_model(ours, CASTS[cast](transformers.AutoModelForCausalLM.from_pretrained(folder)))
    assert unread(ours) == {name for name, _ in ours.named_parameters()}


def test_a_cast_or_a_copy_in_a_forward_pass_has_a_gradient(folder):
    model = load_model(folder)
    norm, other = model.model.norm.weight, model.model.layers[0].input_layernorm.weight
    norm.to(torch.float64).sum().backward()
    assert norm.grad.eq(1).all()
    other.detach().to(torch.float32, copy=True).zero_()
    assert other.all()


CHANGES = {
    "in place": lambda model: model.model.norm.weight.data.mul_(2),
    "through the state dict": lambda model: model.state_dict()["model.norm.weight"][3:].zero_(),
    "by assignment": lambda model: setattr(model.model.norm.weight, "data", torch.arange(36.0)),
    "by an initialiser": lambda model: torch.nn.init.constant_(model.lm_head.weight, 0.5),
    "resized": lambda model: model.resize_token_embeddings(80),
    "cast": lambda model: model.half(),
    "loaded": lambda model: model.load_state_dict(make_model("smol", seed=7).state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_take_effect_and_leave_copies_alone(folder, change):
    ours, theirs = load_model(folder), transformers.AutoModelForCausalLM.from_pretrained(folder)
    twin = copy.deepcopy(ours)
    for model in (ours, theirs):
        torch.manual_seed(0)
        CHANGES[change](model)
    assert_same_model(ours, theirs)
    assert_same_model(twin, make_model("smol"))


def test_it_can_be_saved_and_pickled(folder, tmp_path):
    load_model(folder).save_pretrained(tmp_path / "again")
    assert_same_model(load_model(tmp_path / "again"), make_model("smol"))
    weight = pickle.loads(pickle.dumps(load_model(folder).lm_head.weight))
    assert type(weight) is torch.nn.Parameter
    assert torch.equal(weight, make_model("smol").lm_head.weight)


def test_plain_from_pretrained_is_not_deferred_afterwards(folder):
    load_model(folder)
    assert not unread(transformers.AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize(
    ("name", "wide"),
    [
        ("smol", {"vocab_size": 512, "hidden_size": 144, "head_dim": 16}),
        ("mixtral", {"hidden_size": 512}),
        ("gpt2", {"n_embd": 132}),  # whose blocks scale their children's weights
        ("t5", {"d_model": 256, "d_kv": 16, "relative_attention_num_buckets": 256}),
    ],
)
def test_random_weights_have_the_models_own_distribution(name, wide):
    config = transformers.AutoConfig.for_model(**MODELS[name] | wide)
    torch.manual_seed(0)
    ours = load_model(config)
    theirs = type(ours)(config)

    assert unread(ours) == {name for name, _ in theirs.named_parameters()}
    torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))
    for (name, weight), reference in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert weight.std().item() == pytest.approx(reference.std().item(), rel=0.1), name
        assert torch.equal(weight == 0, reference == 0), name  # the padding token's row
    assert len({weight.sum().item() for weight in ours.parameters() if weight.ndim > 1}) > 4


def test_a_weight_that_the_model_does_not_initialise_is_refused():
    class Forgetful(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.gain = torch.nn.Parameter(torch.ones(2))

    with pytest.raises(ValueError, match=r"Forgetful\._init_weights leaves gain unset"):
        load_model(make_model().config, model_class=Forgetful).gain.sum()


def test_a_cast_is_put_off_too_and_rounds_as_it_would_have(tmp_path):
    make_model().save_pretrained(tmp_path)
    model, expected = load_model(tmp_path, dtype=torch.bfloat16), make_model().bfloat16().float()
    for weight in model.parameters():
        weight.data = weight.data.to(torch.float32)
    assert all(is_unread(weight) and weight.dtype == torch.float32 for weight in model.parameters())

    wide = model.lm_head.weight.data.to(torch.float64)
    with torch.no_grad():
        model.lm_head.weight.zero_()
    assert torch.equal(wide, expected.lm_head.weight.double())
    assert torch.equal(model.model.norm.weight, expected.model.norm.weight)
