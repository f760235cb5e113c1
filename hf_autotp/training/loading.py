"""`load_model`."""

from typing import Any

from hf_autotp.mesh import Mesh
from hf_autotp.training.engine_setup import install_config, start_engine_job
from hf_autotp.weights.loading import Name, load_deferred


def load_model(name: Name, args: Any = None, *, model_class: Any = None, **from_pretrained_kwargs: Any) -> Any:
    """Like `from_pretrained`, but no weight is read until a trainer or `initialize` gives each rank its own part.

    The result is an ordinary model on the host, which PEFT can wrap. A weight that the script uses before then is
    loaded whole. With `args`, all ranks must call it.

    Args:
        name: A model's name on the Hub, or its folder; a PEFT adapter's, to go on training it; or a model's config,
            for random weights.
        args: The training arguments, whose DeepSpeed config is put in force. A hand-written loop needs none.
        model_class: Such as `AutoModelForTokenClassification`. By default it is the class that the model was saved
            from, a sequence classifier if `num_labels` is given, or else a language model.
    """
    if args is None or (mesh := start_engine_job(args)) is None:
        return load_deferred(name, model_class, **from_pretrained_kwargs)
    install_config(args, mesh)
    return load_on_all_ranks(name, mesh, model_class=model_class, **from_pretrained_kwargs)


def load_on_all_ranks(name: Name, mesh: Mesh, **options: Any) -> Any:
    """If it fails on one, say for a folder that only the first node has, all raise."""
    loaded = []
    mesh.run_on_all(
        lambda: loaded.append(load_deferred(name, **options)),
        lambda reason: OSError(f"{getattr(name, 'model_type', name)} could not be loaded: {reason}"),
    )
    return loaded[0]
