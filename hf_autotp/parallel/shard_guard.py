"""Keeps other code from taking a rank's part of the vocabulary for all of it.

Fused losses multiply by `lm_head.weight` without calling the head. On a shard that gives a softmax over some of the
tokens, and a loss that looks healthy. So the weight, and each view or cast of it, refuses products and lookups.
"""

from typing import Any

from torch import Tensor, nn

from hf_autotp import _upstream

_PRODUCTS = {"linear", "linear_cross_entropy", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "einsum"}
_PRODUCTS |= {"addmm", "addmm_", "addmv", "baddbmm", "inner", "tensordot", "cdist", "cosine_similarity"}
_LOOKUPS = {"embedding", "embedding_bag", "index_select", "gather"}
_SAME_ROWS = {"T", "mT", "t", "transpose", "permute", "view", "reshape", "unsqueeze", "expand", "contiguous", "data"}
_SAME_ROWS |= {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "detach", "clone"}
_SAME_ROWS |= {"__getitem__", "narrow", "chunk", "split", "normalize", "mul", "div"}


class VocabularyShard(Tensor):
    """Its own layers, which know which tokens it has, use it inside `_upstream.as_plain_tensors`."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        looks_up = name in _LOOKUPS or (name == "__getitem__" and isinstance(args[1], Tensor | list))
        if (looks_up or name in _PRODUCTS) and not _upstream.is_in_backward():
            raise RuntimeError(
                f"The weight of the head or the embedding was used directly (in {name.strip('_')}), but it holds only "
                "this rank's part of the vocabulary. Call the module, as in model.get_output_embeddings()(hidden), or "
                "remove the fused loss that reads its weight: the built-in loss needs no whole logits."
            )
        with _upstream.as_plain_tensors():
            result = function(*args, **(kwargs or {}))
            return _guarded(result) if name in _SAME_ROWS else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Checkpoints must not name this class."""
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()


class GuardedParameter(nn.Parameter, VocabularyShard):
    __torch_function__ = VocabularyShard.__torch_function__


def _guarded(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_guarded, result))
    return result.as_subclass(VocabularyShard) if type(result) is Tensor else result
