"""Batches, data sets and evaluations that are not the plain kind."""

import pickle
from dataclasses import replace
from functools import partial
from itertools import islice
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from accelerate.utils import DataLoaderConfiguration
from cases import Case, Stream, assert_equals_one_process, make_rows, make_trainer, pad_rows, rank, train
from datasets import Dataset
from datasets.distributed import split_dataset_by_node
from interrupted import JOB, assert_identical, resume
from scripts import IN_ORDER, assert_refused, subclass, warnings_of
from torch.utils.data import DataLoader

from hf_autotp.data import dispatch
from hf_autotp.data.loader import GroupLoader

CASE = Case(micro_batch=2)


def test_evaluation_that_gathers_objects(tp2xdp2, tmp_path):
    def script(tp=None):
        trainer = make_trainer(Case(arguments={"eval_use_gather_object": True}), tmp_path, tp)
        output = trainer.predict(make_rows(7, lengths=(11, 5, 8)))
        return output.metrics["test_loss"], torch.tensor(output.predictions), torch.tensor(output.label_ids)

    for result in tp2xdp2.run(script, 2):
        torch.testing.assert_close(result, script(), rtol=1e-4, atol=1e-5)


def test_gathering_texts_beside_tensors_of_uneven_shapes(dp2, tmp_path):
    def script():
        gather = make_trainer(CASE, tmp_path, 1).accelerator.gather_for_metrics
        return gather({"texts": [f"row {rank()}"], "maps": (torch.ones(1, 1, 1 + rank()),)})

    gathered = dp2.run(script)[1]
    assert gathered["texts"] == ["row 0", "row 1"]
    assert gathered["maps"][0].tolist() == [[[1, -100]], [[1, 1]]]


def test_a_batch_with_an_array_an_object_and_a_nan(tp2, tmp_path):
    def collate(rows):
        extras = {"ids": np.arange(len(rows)), "note": SimpleNamespace(), "scores": torch.full((len(rows),), torch.nan)}
        return pad_rows(rows) | extras

    assert_equals_one_process(tp2, replace(CASE, options=lambda model: {"data_collator": collate}), tmp_path)


class Counting(torch.utils.data.SequentialSampler):
    given = 0

    def __iter__(self):
        for self.given in super().__iter__():
            yield self.given


def test_an_epoch_of_ten_million_rows_starts_without_listing_them(dp2, tmp_path):
    def script():
        mesh, sampler = make_trainer(CASE, tmp_path, 1).accelerator.mesh, Counting(range(10_000_000))
        loader = GroupLoader(DataLoader(range(10_000_000), sampler=sampler), mesh, DataLoaderConfiguration())
        return [int(batch) for batch in islice(loader, 3)], sampler.given

    (first, listed), (second, _) = dp2.run(script)
    assert (first, second) == ([0, 2, 4], [1, 3, 5])
    assert listed < 2 * dispatch.CHUNK_ROUNDS


class DrawingAsItGoes(torch.utils.data.RandomSampler):
    def __iter__(self):
        return (int(torch.randint(len(self), ())) for _ in range(len(self)))


def drawing(rows):
    torch.rand(())
    return pad_rows(rows)


def in_small_chunks(function, *args):
    with patch.object(dispatch, "CHUNK_ROUNDS", 2):
        return function(*args)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.covering("0")
def test_the_order_does_not_depend_on_the_chunks(dp2, workers, tmp_path):
    def sampler(self, inherited, *args):
        return DrawingAsItGoes(self.train_dataset)

    job = replace(JOB, data=partial(make_rows, 27), trainer=subclass(_get_train_sampler=sampler))
    job = replace(job, options=lambda model: {"data_collator": drawing}, engine={"dataloader_num_workers": workers})
    unbroken = dp2.run(in_small_chunks, train, job, tmp_path / "unbroken", 1)[0]
    resumed = dp2.run(in_small_chunks, resume, job, tmp_path / "resumed", 1, tmp_path / "unbroken/checkpoint-2")[0]
    assert_identical(resumed, unbroken)
    assert dp2.run(train, job, tmp_path / "at once", 1)[0].series("loss")[:4] == unbroken.series("loss")[:4]


def test_a_view_is_sent_without_the_tensor_that_it_is_cut_from(tp2, tmp_path):
    def script():
        tokens = torch.arange(1_000_000).view(-1, 10) % 67
        views = {"data_collator": lambda rows: {"input_ids": tokens[:2], "labels": tokens[:2]}}
        trainer = make_trainer(replace(CASE, options=lambda model: views), tmp_path, 2)
        with patch("torch.distributed.send_object_list", wraps=torch.distributed.send_object_list) as send:
            batch = next(iter(trainer.get_train_dataloader()))
        return batch["labels"].tolist(), sum(len(pickle.dumps(call.args[0])) for call in send.call_args_list)

    (first, sent), (second, _) = tp2.run(script)
    assert first == second == torch.arange(20).view(2, 10).tolist()
    assert 0 < sent < 10_000


def test_labels_that_are_all_ignored_are_warned_of(tp2, tmp_path):
    masked = replace(CASE, data=lambda: [row | {"labels": [-100] * 11} for row in make_rows(8)])
    said = [tp2.run(warnings_of, train, case, tmp_path, 2)[0] for case in (masked, CASE)]
    assert ["All labels of the first step are -100" in each for each in said] == [True, False]


def test_an_empty_stream_is_refused(tp2xdp2, tmp_path):
    case = replace(CASE, data=lambda: Stream([]), arguments={"max_steps": 2})
    assert_refused(tp2xdp2, "train_dataset gave no batch", train, case, tmp_path, 2)


def test_a_stream_that_is_split_by_node_is_refused(dp2, tmp_path):
    def stream():
        return split_dataset_by_node(Dataset.from_list(make_rows()).to_iterable_dataset(), rank(), 2)

    assert_refused(
        dp2, "split_dataset_by_node", train, replace(CASE, data=stream, arguments={"max_steps": 2}), tmp_path, 1
    )


def test_one_replicas_collator_raises_and_the_script_still_saves(tp2xdp2, tmp_path):
    rows = make_rows()

    def collate(batch):
        if batch[0] == rows[18]:
            raise KeyError("a bad row")
        return pad_rows(batch)

    def script():
        case = replace(CASE, arguments=IN_ORDER, options=lambda model: {"data_collator": collate})
        trainer = make_trainer(case, tmp_path, 2)
        try:
            trainer.train()
        except (KeyError, RuntimeError) as error:
            return str(error)
        finally:
            trainer.save_model()

    assert all("a bad row" in message for message in tp2xdp2.run(script))
    assert (tmp_path / "model.safetensors").exists()
