"""The parts that a layer is made of. Each kind is applied in `parallel/apply.py`, and costed in `planner/layers.py`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_autotp._upstream import shape_of
from hf_autotp.kernels.variants import Activation
from hf_autotp.sharding.formulas import NormFormula
from hf_autotp.sharding.peft import layers_behind
from hf_autotp.sharding.spec import Heads, ShardSpec
from hf_autotp.sharding.styles import Style

Member = nn.Module | nn.Parameter
Specs = dict[nn.Module, dict[str, ShardSpec]]  # for each module, by the names of its sharded parameters

FULL_ON_EACH_RANK = "whole on each rank"


class Remark(NamedTuple):
    """An entry of the start-up summary, where a line is a `text` followed by the `name` of each remark that has it."""

    text: str
    name: str


class Part(Protocol):
    """A piece of a layer that is sharded in one way."""

    @property
    def module(self) -> nn.Module: ...

    @property
    def allows_sequence_parallel(self) -> bool:
        """Tells whether it can be given a rank's tokens in place of all."""

    def specs(self) -> Specs:
        """Returns the parameters to shard, those of PEFT's adapters among them."""

    def on_shards(self) -> list[Member]:
        """Returns the members that see only a rank's heads or features, and so get only a part of their gradient."""

    def remarks(self) -> list[Remark]:
        """Returns what a user would not expect of it."""


@dataclass
class Block:
    """A part whose input column-parallel layers read, and whose output a row-parallel layer writes.

    A layer is given by its slot: the module that holds it and its adapters.
    """

    allows_sequence_parallel: ClassVar[bool] = True

    module: nn.Module
    columns: dict[nn.Module, ShardSpec]
    row: nn.Module
    features: ShardSpec  # that the row reads
    entries: list[nn.Module]  # the layers that read from outside the block
    replicated: list[Member]  # the other members

    @property
    def has_other_readers(self) -> bool:
        """Tells whether anything but its columns may read its input, as latent attention's projections do."""
        return not set(self.entries) <= self.columns.keys() or any(map(_has_matrix, self.replicated))

    def linears(self) -> dict[nn.Module, ShardSpec]:
        """Returns each sharded linear layer. Dimension 0 of its spec is its outputs, and 1 its inputs."""
        return _behind_slots({self.row: self.features.along(1), **self.columns})

    def specs(self) -> Specs:
        return {layer: linear_specs(layer, spec) for layer, spec in self.linears().items()}

    def on_shards(self) -> list[Member]:
        return [*self.columns, self.row, *self.replicated]

    def remarks(self) -> list[Remark]:
        return []


@dataclass
class Mlp(Block):
    """A block that is sharded by features."""


class SpreadNorm(NamedTuple):
    """A norm whose statistics are over features that several ranks hold."""

    module: nn.Module
    features: ShardSpec
    formula: NormFormula | None  # without one, it has to be given all the features


class Indexer(NamedTuple):
    """The module that picks the keys of sparse attention, by scores that are a sum over heads of its own."""

    module: nn.Module
    heads: ShardSpec
    columns: dict[nn.Module, ShardSpec]

    def linears(self) -> dict[nn.Module, ShardSpec]:
        return _behind_slots(self.columns)


@dataclass
class Attention(Block):
    """A block that is sharded by heads."""

    heads: Heads
    settings: dict[str, tuple[int, ...]]  # the module's attributes, by rank
    spread_norms: list[SpreadNorm] = field(default_factory=list)  # those that reach across heads
    head_tables: list[str] = field(default_factory=list)  # attributes that have or give a value for each head
    regrouped: dict[nn.Module, ShardSpec] = field(default_factory=dict)  # the outputs needed, if not the rows held
    indexer: Indexer | None = None

    def specs(self) -> Specs:
        linears = self.linears() | ({} if self.indexer is None else self.indexer.linears())
        return {layer: linear_specs(layer, spec) for layer, spec in linears.items()}


class SharedStates(NamedTuple):
    """Mamba2's B and C where several ranks read the same. Each computes a part of them, and they are gathered."""

    column: nn.Module  # whose outputs are the gate, the features, B and C, and the time steps
    held: ShardSpec
    needed: ShardSpec


@dataclass
class Mixer(Block):
    """A recurrent or convolutional block that is sharded by heads. Like attention, it needs whole rows."""

    settings: dict[tuple[nn.Module, str], tuple[int, ...]]  # attributes, by rank
    tables: dict[tuple[nn.Module, str], ShardSpec]  # replicated tensors, of which each rank uses a part
    shared_states: SharedStates | None = None
    spread_norm: SpreadNorm | None = None


@dataclass(frozen=True)
class Experts:
    """A mixture's fused experts, which are dealt to the ranks whole, or each sharded by features."""

    allows_sequence_parallel: ClassVar[bool] = True

    module: nn.Module
    slot: nn.Module  # which holds the module and its adapters
    holder: nn.Module  # of the weights: the module, or DBRX's child of it
    weights: dict[str, ShardSpec]  # by the parameters' names
    count: int
    features: int  # that a rank has of one expert
    lora_factors: dict[nn.Module, ShardSpec] = field(default_factory=dict)  # those that are sharded
    activation: Activation | None = None  # if the experts are plain GLUs
    settings: dict[tuple[nn.Module, str], tuple[int, ...]] = field(default_factory=dict)  # attributes, by rank
    owned: ShardSpec | None = None  # each rank's experts, if they are dealt

    def linears(self) -> dict[nn.Module, ShardSpec]:
        return _behind_slots(self.lora_factors)

    def specs(self) -> Specs:
        factors = {layer: linear_specs(layer, spec) for layer, spec in self.linears().items()}
        return {self.holder: self.weights, **factors}

    def on_shards(self) -> list[Member]:
        return [self.slot]

    def remarks(self) -> list[Remark]:
        return [] if self.owned is None else [Remark("dealt to the ranks", type(self.module).__name__)]


@dataclass(frozen=True)
class GroupedLinear:
    """A module that holds one layer of each expert, as a weight [experts, outputs, inputs], sharded by features."""

    allows_sequence_parallel: ClassVar[bool] = False  # its rows have been sorted by expert

    module: nn.Module
    spec: ShardSpec
    gathers: bool = False  # its outputs, which no layer that is sharded by its inputs reads

    def specs(self) -> Specs:
        return {self.module: {"weight": self.spec}}

    def on_shards(self) -> list[Member]:
        return []

    def remarks(self) -> list[Remark]:
        return []


@dataclass(frozen=True)
class Gathered:
    """A linear layer with a sharded weight, which takes and gives all features. That suits any architecture."""

    allows_sequence_parallel: ClassVar[bool] = True  # where it gathers its weight, and not its activations

    module: nn.Module
    spec: ShardSpec  # of its outputs
    parent: str  # the class of the module that holds it

    def specs(self) -> Specs:
        return {self.module: linear_specs(self.module, self.spec)}

    def on_shards(self) -> list[Member]:
        return []

    def remarks(self) -> list[Remark]:
        return [Remark("split layer by layer", self.parent)]


@dataclass(frozen=True)
class Replicated:
    """A module that each rank holds and runs in full."""

    module: nn.Module
    remark: str = FULL_ON_EACH_RANK
    allows_sequence_parallel: bool = False

    def specs(self) -> Specs:
        return {}

    def on_shards(self) -> list[Member]:
        return []

    def remarks(self) -> list[Remark]:
        return [Remark(self.remark, type(self.module).__name__)]


class Candidate(NamedTuple):
    """The members of a module that looks like a block, before it is known whether they can be sharded as one."""

    module: nn.Module
    columns: Mapping[nn.Module, Style]
    row: nn.Module
    others: dict[str, Member]  # which may act between those, by their attribute's name
    is_declared: bool  # by the user, who then answers for the others


def linear_specs(layer: nn.Module, spec: ShardSpec) -> dict[str, ShardSpec]:
    """Returns the specs of a linear layer's parameters, from that of its outputs (dimension 0) or its inputs (1)."""
    specs = {"weight": spec.along(1 - spec.dim) if isinstance(layer, Conv1D) else spec}
    if spec.dim == 0 and getattr(layer, "bias", None) is not None:
        specs["bias"] = spec
    return specs


def _has_matrix(member: Member) -> bool:
    return isinstance(member, nn.Module) and any(len(shape_of(weight)) > 1 for weight in member.parameters())


def _behind_slots(slots: dict[nn.Module, ShardSpec]) -> dict[nn.Module, ShardSpec]:
    return {layer: spec for slot, spec in slots.items() for layer in layers_behind(slot, spec.dim)}
