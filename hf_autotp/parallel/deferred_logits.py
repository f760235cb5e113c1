"""Logits that are not computed unless a model's code needs more of them than their cross-entropy.

Between its head and its loss, a model may cast, scale, cap, shift and flatten the logits. `DeferredLogits` notes each
of those steps, so no family needs a description. Any other operation gets the true logits, and so its true result.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol
from weakref import ref

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hf_autotp import _upstream
from hf_autotp.errors import RefusalError
from hf_autotp.kernels.variants import LogitTransform
from hf_autotp.parallel.intercepting import METADATA, RESHAPES, operation_name, picks_tokens
from hf_autotp.parallel.loss import Scoring


class Head(Protocol):
    """The layer that would have computed the logits."""

    def logits(self, hidden: Tensor, operation: str) -> Tensor:
        """Returns the true logits, which `operation` needs."""

    def losses(self, hidden: Tensor, scoring: Scoring) -> Tensor:
        """Returns the cross-entropy of each token."""


@dataclass(frozen=True)
class _Recipe:
    """The logits as `cap * tanh(x / divisor)` or `x / divisor`, where x is `head(hidden) + offset`."""

    hidden: Tensor  # [..., H]
    dtype: torch.dtype
    offset: Tensor | None = None  # [V]
    divisor: float = 1
    cap: float | None = None

    @property
    def transform(self) -> LogitTransform:
        return LogitTransform(self.divisor) if self.cap is None else LogitTransform(self.divisor / self.cap, self.cap)

    def scaled(self, factor: float = 1, divisor: float = 1) -> "_Recipe":
        if self.cap is None:
            return replace(self, divisor=self.divisor * divisor / factor)
        return replace(self, cap=self.cap * factor / divisor)


@dataclass
class _Source:
    """One call of a head, with all that has been made of its result."""

    head: Head
    vocabulary: int
    derived: list["ref[DeferredLogits]"] = field(default_factory=list)

    def compute_all(self, operation: str) -> None:
        """Computes them in the order in which they were made, before an operation can change one in place."""
        derived, self.derived = self.derived, []
        for logits in derived:
            if (each := logits()) is not None:
                with torch.set_grad_enabled(each.requires_grad):
                    each.computed, each.compute = each.compute(operation), None


class DeferredLogits(Tensor):
    source: _Source
    recipe: _Recipe
    compute: Any  # gives the values, and is dropped then
    computed: Tensor | None

    @classmethod
    def of(cls, head: Head, hidden: Tensor, vocabulary: int) -> "DeferredLogits":
        _upstream.hide_from_compiler(cls)
        recipe = _Recipe(hidden, hidden.dtype)
        return cls._derive(_Source(head, vocabulary), recipe, lambda operation: head.logits(hidden, operation))

    @classmethod
    def _derive(cls, source: _Source, recipe: _Recipe, compute: Callable[[str], Tensor]) -> "DeferredLogits":
        # The anchor stands for the head's weight, which may be all that is trained.
        anchor = recipe.hidden.new_full((), torch.nan, dtype=recipe.dtype, requires_grad=torch.is_grad_enabled())
        logits = _Placeholder.apply(anchor, (*recipe.hidden.shape[:-1], source.vocabulary)).as_subclass(cls)
        logits.source, logits.recipe, logits.compute, logits.computed = source, recipe, compute, None
        source.derived.append(ref(logits))
        return logits

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation_name(function), kwargs or {}
        if name in METADATA:
            with _upstream.disable_torch_function():
                return function(*args, **kwargs)

        def compute(operation: str) -> Any:
            true_args, true_kwargs = tree_map_only(cls, lambda each: each._true(operation), (args, kwargs))
            return function(*true_args, **true_kwargs)

        logits, *others = args or [None]
        if isinstance(logits, cls) and logits.computed is None:
            if name == "cross_entropy" and (loss := logits._cross_entropy(*others, **kwargs)) is not None:
                return loss
            if (recipe := logits._after(name, others, kwargs)) is not None:
                return cls._derive(logits.source, recipe, compute)
        return compute(name)

    def _true(self, operation: str) -> Tensor:
        self.source.compute_all(operation)
        assert self.computed is not None
        return self.computed

    def _after(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> _Recipe | None:
        """Returns the recipe of an operation's result, or None if it has none."""
        recipe, vocabulary = self.recipe, self.source.vocabulary
        if self.requires_grad != torch.is_grad_enabled() or any(isinstance(each, DeferredLogits) for each in args):
            return None
        if name in ("float", "to"):
            result = getattr(recipe.hidden.new_empty(0, dtype=recipe.dtype), name)(*args, **kwargs)
            is_alike = result.is_floating_point() and result.device == recipe.hidden.device
            return replace(recipe, dtype=result.dtype) if is_alike else None
        if name in RESHAPES:
            shape = getattr(torch.empty(self.shape, device="meta"), name)(*args, **kwargs).shape
            fits = shape[-1] == vocabulary
            return replace(recipe, hidden=recipe.hidden.reshape(*shape[:-1], recipe.hidden.size(-1))) if fits else None
        if name == "tanh" and recipe.cap is None and not kwargs:
            return replace(recipe, cap=1)
        if kwargs or len(args) != 1:
            return None
        (operand,) = args
        if name == "__getitem__" and picks_tokens(operand, self.ndim):
            return replace(recipe, hidden=recipe.hidden[operand])
        if name in ("mul", "__rmul__", "div") and isinstance(operand, int | float) and operand > 0:
            return recipe.scaled(divisor=operand) if name == "div" else recipe.scaled(factor=operand)
        is_bias = isinstance(operand, Tensor) and operand.shape in [(vocabulary,), (1, vocabulary)]
        is_bare = recipe.offset is None and recipe.transform == LogitTransform() and self.ndim > 1
        if name == "add" and is_bias and is_bare and not operand.requires_grad:  # as BART adds a buffer
            return replace(recipe, offset=operand.flatten(), dtype=torch.promote_types(recipe.dtype, operand.dtype))
        return None

    def _cross_entropy(
        self, target: Tensor, ignore_index: int = -100, reduction: str = "mean", **options: Any
    ) -> Tensor | None:
        """Returns what torch's function does, or None if it is asked for more than the plain loss of class numbers."""
        is_plain = all(value is None or (key == "label_smoothing" and value == 0) for key, value in options.items())
        if not is_plain or self.ndim != 2 or target.shape != self.shape[:1] or not len(target):
            return None
        counted, recipe = target != ignore_index, self.recipe
        losses = self.source.head.losses(
            recipe.hidden, Scoring(target * counted, recipe.transform, offset=recipe.offset)
        )
        losses = torch.where(counted, losses, 0)  # not a product, whose gradient would be NaN for no targets
        if reduction == "none":
            return losses
        return losses.sum() if reduction == "sum" else losses.sum() / counted.sum()


class _Placeholder(torch.autograd.Function):
    """Gives a tensor of the logits' shape with no memory. Only a custom autograd function can send it a gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, shape: tuple[int, ...]) -> Tensor:
        return anchor.expand(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise RefusalError(
            "The model gave its logits to an autograd function of its own, but they were left out for the chunked "
            "loss. Call that function at every step, so that the dry run sees it, or set autotp_check=False."
        )
