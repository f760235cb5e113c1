"""Whatever the data's form, the ranks train on the batches of one process, and see each row once an epoch."""

import random
from collections import Counter
from functools import partial

import datasets
import pytest
import torch
import transformers
from cases import Case, Stream, assert_equals_one_process, make_rows, make_trainer, pad_rows, rank, train, zero
from torch.utils.data import DataLoader, DistributedSampler

RAGGED = partial(make_rows, lengths=(5, 12, 7, 3))


class SizedStream(Stream):
    def __len__(self):
        return len(self.rows)


def streamed(rows):
    return datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=4).shuffle(seed=3, buffer_size=5)


def collating(collator):
    return lambda model: {"data_collator": collator}


@pytest.mark.parametrize("rows", [1, 17, 19, 22])
@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.covering
def test_a_short_last_batch_over_several_epochs(tp2xdp2, rows, stage, tmp_path):
    case = Case(data=partial(RAGGED, rows), arguments={"num_train_epochs": 2}, engine=zero(stage), micro_batch=2)
    assert_equals_one_process(tp2xdp2, case, tmp_path)


@pytest.mark.parametrize("wrap", [Stream, SizedStream, streamed, datasets.Dataset.from_list])
def test_streams_and_datasets_that_end_inside_a_step(tp2xdp2, wrap, tmp_path):
    assert_equals_one_process(
        tp2xdp2, Case(data=lambda: wrap(RAGGED(13)), arguments={"max_steps": 5}, micro_batch=2), tmp_path
    )


@pytest.mark.parametrize("persistent", [False, True])
def test_dataloader_workers(tp2xdp2, persistent, tmp_path):
    workers = {"dataloader_num_workers": 2, "dataloader_persistent_workers": persistent}
    engine = {**workers, "dataloader_multiprocessing_context": "fork"}
    case = Case(data=partial(RAGGED, 10), arguments={"num_train_epochs": 2}, engine=engine, micro_batch=2)
    assert_equals_one_process(tp2xdp2, case, tmp_path)


def test_left_padding(tp2xdp2, tmp_path):
    def rows():  # a row's first label would be predicted from padding, in the batches that have some
        return [{**row, "labels": [-100, *row["labels"][1:]]} for row in RAGGED()]

    case = Case(data=rows, micro_batch=2, options=collating(partial(pad_rows, side="left")))
    assert_equals_one_process(tp2xdp2, case, tmp_path)


def test_padding_free_batches(tp2xdp2, tmp_path):
    case = Case(data=RAGGED, micro_batch=2, options=collating(transformers.DataCollatorWithFlattening()))
    assert_equals_one_process(tp2xdp2, case, tmp_path)


def test_a_micro_batch_with_no_labels(tp2xdp2, tmp_path):
    rows = [{**row, "labels": [-100] * 11} if index % 3 == 0 else row for index, row in enumerate(make_rows())]
    assert_equals_one_process(tp2xdp2, Case(data=lambda: rows), tmp_path)


def mask_at_random(rows):
    batch = pad_rows(rows)
    batch["labels"][torch.rand(batch["labels"].shape) < 0.3] = -100
    return batch


def test_a_random_collator_draws_what_it_would_in_one_process(tp2, tmp_path):
    assert_equals_one_process(tp2, Case(micro_batch=8, options=collating(mask_at_random)), tmp_path)


class Unseeded(Stream):
    def __iter__(self):
        return iter(random.SystemRandom().sample(self.rows, len(self.rows)))


def rows_trained_on(case, folder):
    trainer = make_trainer(case, folder, 2)
    transformers.set_seed(rank())
    seen = []

    def note(model, args, kwargs):
        if trainer._autotp.stepper.micro_batch.weight > 0:
            seen.extend(tuple(row) for row in kwargs["input_ids"].tolist())

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    trainer.train()
    return seen


@pytest.mark.parametrize(
    ("wrap", "arguments"),
    [
        (list, {}),
        (list, {"train_sampling_strategy": "group_by_length"}),
        (Unseeded, {}),
        (streamed, {"dataloader_num_workers": 2, "dataloader_multiprocessing_context": "fork"}),
    ],
)
@pytest.mark.covering("list-arguments0", "streamed-arguments3")
def test_each_row_is_seen_once_an_epoch_although_the_ranks_have_other_seeds(tp2xdp2, wrap, arguments, tmp_path):
    case = Case(data=lambda: wrap(make_rows(13)), arguments={"max_steps": 4, **arguments}, micro_batch=2)
    first, follower, second, its_follower = tp2xdp2.run(rows_trained_on, case, tmp_path)

    assert (first, second) == (follower, its_follower)
    assert Counter(first + second) == {tuple(row["input_ids"]): 2 for row in make_rows(13)}


def with_own_loader(library, **options):
    class OwnLoader(library.Trainer):
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, self._train_batch_size, collate_fn=pad_rows, **options)

    return OwnLoader


def test_a_subclasss_own_loader_is_dealt_too(tp2xdp2, tmp_path):
    assert_equals_one_process(tp2xdp2, Case(trainer=with_own_loader, micro_batch=2), tmp_path)


def test_a_distributed_sampler_is_refused(tp2, tmp_path):
    case = Case(trainer=lambda library: with_own_loader(library, sampler=DistributedSampler(make_rows(), 2, rank())))
    for message in tp2.errors(train, case, tmp_path, 2):
        assert "DistributedSampler" in message


def test_a_collators_error_reaches_the_followers(tp2, tmp_path):
    for message in tp2.errors(train, Case(options=collating(lambda rows: rows[0]["image"])), tmp_path, 2):
        assert "'image'" in message
