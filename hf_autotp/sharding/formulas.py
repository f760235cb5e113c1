"""Describes what each of our fused ops computes. `matching.py` finds the one that a module does."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from torch import Tensor

from hf_autotp.kernels.variants import Activation, Rope

# The functions that transformers' attention modules and gated delta nets call.
ROPE_FUNCTION, DELTA_RULE_FUNCTION = "apply_rotary_pos_emb", "torch_chunk_gated_delta_rule"
SELECTION_FUNCTION = "select_indexer_tokens"  # that an indexer hands its scores to


class Gate(Enum):
    """The place at which a norm multiplies by the SiLU of a second input."""

    NONE = auto()
    BEFORE = auto()
    AFTER = auto()


@dataclass(frozen=True)
class NormFormula:
    eps_name: str  # the module's attribute
    offset: int  # that is added to the weight
    gate: Gate
    groups: int  # of features, each with statistics of its own


@dataclass(frozen=True)
class MlpFormula:
    """row(activation(gate) * up). Its members are given by their names in the module."""

    columns: tuple[str, ...]  # gate and up, or one layer that packs both
    row: str
    others: tuple[str, ...]  # the activation, if it is a module
    activation: Activation


class Tables(IntEnum):
    """The form in which a family hands over RoPE's cosines and sines."""

    BY_FEATURE = auto()
    BY_PAIR = auto()
    BY_PAIR_TWICE = auto()


@dataclass(frozen=True)
class RopeFormula:
    tensors: int  # that one call rotates: query and key, or one of them
    tables: Tables
    is_interleaved: bool
    is_partial: bool  # whether tables narrower than a head leave its other features as they are
    reads_projections: bool = False  # whether attention hands it its first two layers' outputs as they are

    def rope(self, cos: Tensor, sin: Tensor, head_width: int) -> Rope | None:
        """Returns the tables as the kernel takes them, or None if it cannot."""
        if cos.ndim != 3 or cos.requires_grad or sin.requires_grad:
            return None
        cos, sin = self._by_feature(cos), self._by_feature(sin)
        fits = cos.size(-1) <= head_width if self.is_partial else cos.size(-1) == head_width
        return Rope(cos, sin, head_width, self.is_interleaved) if fits and cos.size(-1) % 2 == 0 else None

    def _by_feature(self, table: Tensor) -> Tensor:
        if self.tables is Tables.BY_FEATURE:
            return table
        by_pair = table if self.tables is Tables.BY_PAIR else table[..., : table.size(-1) // 2]
        return by_pair.repeat_interleave(2, -1) if self.is_interleaved else by_pair.repeat(1, 1, 2)


@dataclass(frozen=True)
class DeltaRuleFormula:
    """The gated delta rule, with normalised queries and keys."""


Formula = NormFormula | MlpFormula | RopeFormula | DeltaRuleFormula
