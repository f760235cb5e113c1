"""Attention and MLP modules: column-split layers read their input, and a row-split layer writes their output."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hf_autotp.sharding.spec import Heads, ShardSpec
from hf_autotp.sharding.styles import Style


@dataclass(frozen=True)
class Parts:
    """What a block would be made of. A layer is given by its slot: the module that holds it and its adapters."""

    owner: Any
    columns: dict[nn.Module, Style]
    row: nn.Module
    others: dict[str, Any]  # the modules and parameters that may act between those, by their attribute's name
    is_declared: bool  # by the user, who then answers for the others


@dataclass
class Block:
    owner: Any
    columns: dict[nn.Module, ShardSpec]
    row: nn.Module
    features: ShardSpec  # that the row reads
    entries: list[nn.Module]  # the layers that read from outside the block
    replicated: list[Any]  # the modules and parameters inside it that are not cut

    # Of attention alone:
    heads: Heads | None = None
    settings: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the owner's attributes, by rank
    wide_norms: dict[nn.Module, ShardSpec] = field(default_factory=dict)  # those that reach across heads
    head_tables: list[str] = field(default_factory=list)  # attributes that have or give a value for each head
    regrouped: dict[nn.Module, ShardSpec] = field(default_factory=dict)  # the outputs needed, if not the rows held
