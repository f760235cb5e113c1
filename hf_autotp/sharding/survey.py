"""Finds what a model is made of: its stacks of layers, its towers, and the style of each module."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from deepspeed.module_inject.autotp_config import AutoTPConfig
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_autotp.sharding.capabilities import Extras
from hf_autotp.sharding.families import family_of, home_of
from hf_autotp.sharding.model_configs import text_config_of
from hf_autotp.sharding.peft import layers_behind, without_adapters
from hf_autotp.sharding.quantization import is_four_bit_linear, unpacked_shape
from hf_autotp.sharding.styles import (
    TOWER_STYLES,
    Style,
    StyleRule,
    by_pattern,
    from_names_and_plan,
    from_partition_config,
)

_TOWER_CONFIG = re.compile("vision|visual|image|audio|speech|vq_|perceiver|qformer")
# Once use_liger_kernel has run, the process builds every model with Liger's modules, which have the same layers.
_KNOWN_CODE = ("torch.nn.", "transformers.", "peft.", "liger_kernel.", "bitsandbytes.")
_tower_style = by_pattern(TOWER_STYLES)


class Survey:
    """The facts about a model's modules that are known before any is planned."""

    def __init__(self, model: nn.Module, tp_specs: AutoTPConfig | None, root: nn.Module, extras: Extras) -> None:
        """Surveys one of the `inner_models` of `root`, whose other modules may share its weights."""
        self.core = core = without_adapters(model)
        self.extras = extras  # that the plan may have
        self.names: dict[nn.Module, str] = {module: name for name, module in root.named_modules()}
        self.towers: list[nn.Module] = []
        self.stacks: dict[Any, list[nn.Module]] = {}  # each innermost transformers model, with its layers
        towers = filter(_TOWER_CONFIG.search, core.config.sub_configs)
        self._tower_configs = {type(getattr(core.config, key, None)) for key in towers}
        self._tower_configs -= {type(None), type(core.config), type(text_config_of(core.config))}
        self._find_layers(core, core)

        self._is_stock = all(home_of(part).startswith("transformers.") for part in (core, *self.stacks))
        self._uses = Counter(parameter for _, parameter in root.named_parameters(remove_duplicate=False))
        self._inner_names = {module: name for name, module in core.named_modules()}
        self._declared: list[StyleRule] = [by_pattern(family_of(part).styles) for part in (*self.stacks, core)]
        if tp_specs is not None:
            source = from_partition_config(tp_specs, core.config.model_type, self._names_linear)
            self._declared.insert(0, source)
        self._inferred = from_names_and_plan(core)
        self._in_towers = {module for tower in self.towers for module in tower.modules()}

    def declared_style(self, module: nn.Module) -> Style | None:
        return next(filter(None, (source(self._inner_names[module]) for source in self._declared)), None)

    def style(self, module: nn.Module) -> Style | None:
        name = self._inner_names[module]
        in_tower = _tower_style(name) if module in self._in_towers else None
        return self.declared_style(module) or in_tower or self._inferred(name)

    def sees_pictures(self, tower: nn.Module) -> bool:
        return type(tower.config) is type(getattr(self.core.config, "vision_config", None))

    def is_foreign(self, module: nn.Module) -> bool:
        """Tells whether a module is a user's replacement for a part of transformers' architecture.

        It may do anything.
        """
        is_declared = any(map(self.declared_style, module.children()))
        is_known = type(module).__module__.startswith(_KNOWN_CODE) or is_plain_linear(module)
        return self._is_stock and not is_known and not is_declared

    def is_familiar(self, module: nn.Module) -> bool:
        return not any(map(self.is_foreign, module.modules()))

    def is_shared(self, module: nn.Module) -> bool:
        """Tells whether another module holds the same weight, for which a cut that suits this one would be wrong."""
        return any(self._uses[parameter] > 1 for parameter in module.parameters())

    def follows(self, tp_specs: AutoTPConfig) -> bool:
        """Tells whether the user's specs match any linear layer."""
        names = filter(self._names_linear, self._inner_names.values())
        return any(tp_specs.find_matching_spec(f"{name}.weight", self.core.config.model_type) for name in names)

    def _names_linear(self, name: str) -> bool:
        module = self.core.get_submodule(name)
        return is_linear(module) and module is not self.core.get_output_embeddings()  # which has keys of its own

    def _find_layers(self, module: nn.Module, stack: PreTrainedModel) -> None:
        if type(getattr(module, "config", None)) in self._tower_configs:
            self.towers.append(module)
        elif isinstance(module, nn.ModuleList):
            if _holds_layers(module):
                self.stacks.setdefault(stack, []).extend(module.children())
        else:
            for child in module.children():
                self._find_layers(child, child if isinstance(child, PreTrainedModel) else stack)


def inner_models(module: nn.Module) -> list[nn.Module]:
    """Returns the outermost transformers models in a module, each with its adapters. That may be the module itself."""
    if isinstance(without_adapters(module), PreTrainedModel):
        return [module]
    return list(dict.fromkeys(model for child in module.children() for model in inner_models(child)))


def is_linear(slot: nn.Module) -> bool:
    """Tells whether the layer that stood in `slot`, before PEFT wrapped it, only multiplies and adds."""
    layer = layers_behind(slot, 0)[0]
    is_known = type(layer) is Conv1D or type(layer).__qualname__ == "FalconLinear" or is_four_bit_linear(layer)
    return is_known or is_plain_linear(layer)


def is_plain_linear(layer: nn.Module) -> bool:
    """Tells whether `layer` is an `nn.Linear`, or a subclass that runs its forward on a weight and a bias alone."""
    kind = type(layer)
    if kind is nn.Linear:
        return True
    # torch's own subclasses are lazy, parametrized, or read by their parent and never called.
    if not issubclass(kind, nn.Linear) or kind.__module__.startswith("torch."):
        return False
    runs_plainly = kind.forward is nn.Linear.forward and kind.__call__ is nn.Linear.__call__
    parameters = {name for name, _ in layer.named_parameters()}
    return runs_plainly and parameters - {"bias"} == {"weight"} and not list(layer.children())


def features_of(slot: nn.Module, dim: int) -> int:
    """Counts a layer's outputs at `dim` 0, and its inputs at 1."""
    layer = layers_behind(slot, dim)[0]
    return unpacked_shape(layer.weight)[1 - dim if isinstance(layer, Conv1D) else dim]


def layers_of(tower: nn.Module) -> Iterator[nn.Module]:
    for child in tower.children():
        if isinstance(child, nn.ModuleList) and _holds_layers(child):
            yield from child.children()
        else:
            yield from layers_of(child)


def _holds_layers(modules: nn.ModuleList) -> bool:
    inside = (part for layer in modules.children() for child in layer.children() for part in child.modules())
    return any(isinstance(part, nn.Linear | Conv1D) for part in inside)
