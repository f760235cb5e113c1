"""Shards the embedding and the head by vocabulary. To their callers they give full results."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from hf_autotp import _upstream
from hf_autotp.mesh import Group
from hf_autotp.overrides import shadowed, temporarily
from hf_autotp.parallel.collectives import reduce_from_tp_region, reduce_scatter_to_sequence_region, split_into_pieces
from hf_autotp.parallel.divergence import Teaching, divergence_from
from hf_autotp.parallel.intercepting import operation_name
from hf_autotp.parallel.layer import ShardedLayer
from hf_autotp.parallel.linear import GatheredLinear
from hf_autotp.parallel.loss import Scoring, Statistics, score_scattered, score_tokens
from hf_autotp.parallel.matmul.pieces import piece_length
from hf_autotp.parallel.scattered import Scattered, is_scattered, whole
from hf_autotp.sharding.spec import ShardSpec

_PRODUCTS = {"linear", "linear_cross_entropy", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "einsum"}
_PRODUCTS |= {"addmm", "addmm_", "addmv", "baddbmm", "inner", "tensordot", "cdist", "cosine_similarity"}
_LOOKUPS = {"embedding", "embedding_bag", "index_select", "gather"}
_SAME_ROWS = {"T", "mT", "t", "transpose", "permute", "view", "reshape", "unsqueeze", "expand", "contiguous", "data"}
_SAME_ROWS |= {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "detach", "clone"}
_SAME_ROWS |= {"__getitem__", "narrow", "chunk", "split", "normalize", "mul", "div"}


class VocabularyShard(Tensor):
    """One rank's rows of an embedding or a head, which refuse uses that would take them for the full matrix.

    Its own layers, which know which tokens it has, use it inside `_upstream.disable_torch_function`.
    """

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation_name(function)
        refuse_direct_use(name, args)
        with _upstream.disable_torch_function():
            return guarded_result(name, function(*args, **(kwargs or {})))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Checkpoints must not name this class."""
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()


class GuardedParameter(nn.Parameter, VocabularyShard):
    __torch_function__ = VocabularyShard.__torch_function__


def refuse_direct_use(operation: str, args: tuple[Any, ...]) -> None:
    """Refuses a product with a head's or an embedding's weight, or a lookup in it."""
    looks_up = operation in _LOOKUPS or (operation == "__getitem__" and isinstance(args[1], Tensor | list))
    if (looks_up or operation in _PRODUCTS) and not _upstream.is_in_backward():
        raise RuntimeError(
            f"The weight of the head or the embedding was used directly (in {operation.strip('_')}), but it holds only "
            "this rank's part of the vocabulary. Call the module, as in model.get_output_embeddings()(hidden), or "
            "remove the fused loss that reads its weight: the built-in loss needs no whole logits."
        )


def guarded_result(operation: str, result: Any) -> Any:
    """Guards the result of an operation on a head's or an embedding's weight, if it has the same rows."""
    if operation not in _SAME_ROWS:
        return result
    if isinstance(result, tuple):
        return tuple(guarded_result(operation, each) for each in result)
    return result.as_subclass(VocabularyShard) if type(result) is Tensor else result


def require_in_vocabulary(tokens: Tensor, size: int, what: str) -> None:
    # No rank would own such a token, so it would pass as zeros where one process raises.
    _upstream.assert_async(
        ((tokens >= 0) & (tokens < size)).all(),
        f"{what} has a token outside the model's vocabulary of {size}. If you added tokens, call "
        "model.resize_token_embeddings(len(tokenizer)) before you make the Trainer.",
    )


class VocabParallelLayer(ShardedLayer):
    tokens: range  # whose rows this rank holds
    adapt: Callable[[Tensor], Tensor] | None = None  # gives the weight with an adapter's rows in it

    @classmethod
    def convert(cls, module: Any, specs: Mapping[str, ShardSpec], group: Group) -> Self:
        module.tokens = specs["weight"].spans[group.rank]
        return super().convert(module, specs, group)

    @contextmanager
    def _using_weight(self) -> Iterator[None]:
        with _upstream.disable_torch_function():
            weight = self.weight if self.adapt is None else self.adapt(self.weight)
            with shadowed(self, weight=weight):
                yield


class VocabParallelEmbedding(VocabParallelLayer):
    """An embedding in which each rank looks up the tokens that it owns, and the group sums the results."""

    scatters = False  # while a stack runs a long row

    @classmethod
    def cut(cls, module: nn.Module, spec: ShardSpec, group: Group) -> Self:
        return cls.convert(module, {"weight": spec}, group)

    @torch.compiler.disable
    def forward(self, input_ids: Tensor) -> Tensor:
        require_in_vocabulary(input_ids, self.num_embeddings, "input_ids")
        if not (self.scatters and input_ids.ndim == 2):
            return reduce_from_tp_region(self._own_rows(input_ids), self.group)
        group, width = self.group, self.embedding_dim
        length = piece_length(-(-input_ids.numel() // group.size), width, group.size)
        pieces = (piece[..., 0] for piece in split_into_pieces(input_ids[..., None], length, group))
        shard = torch.cat([reduce_scatter_to_sequence_region(self._own_rows(ids), group) for ids in pieces], 1)
        return Scattered.of(shard, (*input_ids.shape, shard.size(2)), group)

    def _own_rows(self, input_ids: Tensor) -> Tensor:
        """Returns this rank's term of the sum, which has zeros for the other ranks' tokens."""
        is_mine = (input_ids >= self.tokens.start) & (input_ids < self.tokens.stop)
        has_padding = self.padding_idx is not None and self.padding_idx in self.tokens
        own_padding = self.padding_idx - self.tokens.start if has_padding else None
        with self._using_weight(), temporarily(self, padding_idx=own_padding):
            rows = super().forward((input_ids - self.tokens.start) % len(self.tokens))  # which may scale them
        return rows * (is_mine | self.group.is_simulated)[..., None]


class VocabParallelHead(VocabParallelLayer, GatheredLinear):
    """Gives full logits, except inside `deferring_logits`, where it leaves the projection to `score_deferred`."""

    defers = False
    deferred: Any = None
    was_called = False

    @torch.compiler.disable
    def forward(self, hidden: Tensor, scoring: Scoring | Teaching | None = None) -> Any:
        """Returns logits, or scores them. Scoring is a call of the module too, so that ZeRO-3 gathers the weight."""
        self.was_called = True
        if scoring is None and self.defers:
            self.deferred = hidden
            return hidden.new_empty(*hidden.shape[:-1], 0)  # so that nothing can mistake it for logits
        if not (isinstance(scoring, Scoring) and is_scattered(hidden)):
            hidden = whole(hidden)
        with self._using_weight():
            if scoring is None:
                return super().forward(hidden)
            if isinstance(scoring, Teaching):
                return divergence_from(scoring, hidden.flatten(0, -2), self.weight, self.bias, self.spec, self.group)
            offset = None if scoring.offset is None else scoring.offset[self.tokens.start : self.tokens.stop]
            own = scoring._replace(targets=scoring.targets - self.tokens.start, offset=offset)
            if isinstance(hidden, Scattered):
                return score_scattered(hidden, self.weight, self.bias, own, self.group)
            return score_tokens(hidden.flatten(0, -2), self.weight, self.bias, own, self.group)


def heads_in(slot: nn.Module) -> list[VocabParallelHead]:
    """Returns a model's sharded heads. With PEFT's modules_to_save there is one for each adapter."""
    return [part for part in slot.modules() if isinstance(part, VocabParallelHead)]


@contextmanager
def deferring_logits(heads: list[VocabParallelHead]) -> Iterator[None]:
    with ExitStack() as stack:
        for head in heads:
            stack.enter_context(temporarily(head, defers=True))
        yield


def score_deferred(heads: list[VocabParallelHead], scoring: Scoring) -> tuple[Tensor, Statistics | None]:
    """Returns each target's loss, from the hidden states that the head which was called has kept."""
    require_in_vocabulary(scoring.targets, heads[0].spec.total, "labels")
    return call_deferred(heads, scoring)


def call_deferred(heads: list[VocabParallelHead], request: Scoring | Teaching) -> Any:
    head = next(head for head in heads if head.deferred is not None)
    hidden, head.deferred = head.deferred, None
    return head(hidden, request)


def refuse_bypass(heads: list[VocabParallelHead], model: nn.Module, args: object, outputs: object) -> None:
    """Refuses, as a forward hook, a fused loss that multiplies by a head's weight itself: it sees one rank's tokens."""
    if not any(head.was_called for head in heads):
        raise RuntimeError(
            f"{type(model).__name__}.forward did not call lm_head, whose weight holds only this rank's part of the "
            "vocabulary. Remove the patch or fused loss that replaces it: the built-in loss needs no whole logits."
        )
    for head in heads:
        head.was_called = False


def guard_weights(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, VocabParallelLayer):
            layer.weight.__class__ = GuardedParameter
