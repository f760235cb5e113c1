"""What the parts of `AutoTPMixin` have in common."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import transformers

from hf_autotp.mesh import Mesh

Method = TypeVar("Method", bound=Callable[..., Any])


class MeshTrainer(transformers.Trainer):
    _uses_engine = False
    _mesh: Mesh  # only if it uses the engine


class _EngineOverride:
    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __set_name__(self, owner: Any, name: str) -> None:
        @wraps(self.method)
        def dispatch(trainer: MeshTrainer, *args: Any, **kwargs: Any) -> Any:
            if trainer._uses_engine:
                return self.method(trainer, *args, **kwargs)
            return getattr(super(owner, trainer), name)(*args, **kwargs)

        setattr(owner, name, dispatch)


def with_engine(method: Method) -> Method:
    """Marks an override that applies only when DeepSpeed was asked for. Otherwise the inherited method runs."""
    return cast(Method, _EngineOverride(method))
