"""Everything private or recent that we rely on in torch, DeepSpeed, transformers and accelerate, with the reason."""

from collections.abc import Mapping
from functools import reduce
from importlib import import_module, metadata

from packaging.specifiers import SpecifierSet

VERSIONS = {
    "torch": ">=2.11",
    "deepspeed": ">=0.20.3,<0.21",
    "transformers": ">=5.27,<6",
    "accelerate": ">=1.16,<2",
}

_ZERO = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"

CONTRACT = {
    "torch:_foreach_norm": "takes many gradients' norms in one kernel",
    "torch:_foreach_copy_": "casts many gradients in one kernel",
    "torch:_assert_async": "rejects a token outside the vocabulary without waiting for the GPU",
    "torch:Tensor._make_subclass": "makes a deferred tensor",
    "torch:Tensor._version": "tells whether a mask is still as the loader gave it",
    "torch:_C.DisableTorchFunctionSubclass": "lets a deferred or guarded tensor act as a plain one",
    "torch:_C._current_graph_task_id": "tells the guard of a split vocabulary that a backward pass is running",
    "torch.nn.modules.module:_global_forward_hooks": "holds, like three others, hooks that fused layers must not skip",
    "torch.utils._pytree:tree_map_only": "finds the deferred tensors among an operation's arguments",
    "torch.distributed:ProcessGroup._allgather_base": "gathers tokens without checks that take longer than the call",
    "torch.distributed:ProcessGroup._reduce_scatter_base": "scatters tokens in the same way",
    "torch.distributed.distributed_c10d:_set_pg_timeout": "gives DeepSpeed's groups the user's ddp_timeout",
    "deepspeed.comm.torch:build_shm_op": "is switched off on CPU, where it can hang or crash",
    "deepspeed.runtime.config:_REMOVED_TOP_LEVEL_CONFIG_KEYS": "tells a removed key from a misspelt one",
    "deepspeed.runtime.config:_REMOVED_ZERO_CONFIG_KEYS": "tells a removed key from a misspelt one",
    "deepspeed.utils.groups:_init_tp_mesh_device": "makes the TP and DP groups before the engine exists",
    "deepspeed.utils.groups:_TENSOR_MODEL_PARALLEL_GROUP": "tells the callbacks a stock Trainer's TP size",
    "deepspeed.utils.groups:_ZERO_PARAM_INTRA_PARALLEL_GROUP": "is hpZ's group, which must not mix TP ranks",
    "deepspeed.runtime.zero:Init._convert_to_zero_parameters": "partitions one parameter",
    "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3._create_fp16_sub_groups": "must agree across TP",
    f"{_ZERO}._get_preflattened_grad_partition": "is where a step would copy all its gradients",
    f"{_ZERO}._gradient_stream_safety_enabled": "orders streams for each gradient, which ZeRO-1 does not need",
    f"{_ZERO}._optimizer_step": "steps a slice at a time",
    f"{_ZERO}._lazy_init_hp_params_optimizer_state": "links the optimizer's state to the weights after a step",
    f"{_ZERO}._model_parallel_all_reduce": "sums the gradient norm over the TP group",
    "deepspeed:DeepSpeedEngine._get_param_fragment_func": "gives the values of a quantized partition",
    "deepspeed.runtime.tensor_parallel.init_utils:_TP_MODEL_INIT_ARGS": "ties a process to its first engine's dtype",
    "deepspeed.module_inject.tp_shard:AutoTPMeta.training": "keeps split weights trainable",
    "deepspeed.module_inject.layers:TensorParallel_Layer._tp_partition": "is refused: it cuts a weight in place",
    "deepspeed.module_inject.layers:TensorParallel_Layer._mark_uc_metadata": "describes a shard to checkpoints",
    "deepspeed.module_inject.layers:TensorParallel_Layer._set_param_uc_meta": "describes a shard to checkpoints",
    "deepspeed:DeepSpeedEngine.coalesce_grad_reduction": "lets ZeRO-2 reduce once a step",
    "deepspeed:DeepSpeedEngine._copy_recovery_script": "is switched off, since the script cannot read TP shards",
    "deepspeed:DeepSpeedEngine._get_zero_param_shapes": "gives the order of the weights in ZeRO's flat buffers",
    "deepspeed:DeepSpeedEngine._write_latest_tag": "is put off until a failure of it cannot hang the other ranks",
    "deepspeed.checkpoint.utils:torch_load_mmap": "reads a part of a shard without the rest",
    "deepspeed.checkpoint.affine:ParamAffineMap": "is the checkpoints' description of a shard",
    "accelerate.state:PartialState._shared_state": "is told of CPU ranks, and restored for each trainer",
    "accelerate.state:AcceleratorState._shared_state": "is restored for each trainer",
    "accelerate.state:GradientState._add_dataloader": "tells evaluation which loader is running",
    "accelerate.state:GradientState._remove_dataloader": "tells evaluation which loader is running",
    "transformers.conversion_mapping:get_model_conversion_mapping": "says how a family stores its weights",
    "transformers.core_model_loading:revert_weight_conversion": "gives weights their stored names and shapes",
    "transformers.core_model_loading:_materialize_copy": "reads one stored tensor, which we defer",
    "transformers.core_model_loading:WeightConverter.materialize_tensors": "gives the parts of a fused weight",
    "transformers.masking_utils:find_packed_sequence_indices": "waits for the GPU, and is skipped for plain rows",
    "transformers.modeling_utils:is_deepspeed_zero3_enabled": "decides whether from_pretrained uses zero.Init",
    "transformers:PreTrainedModel._from_config": "builds a model of a given class",
    "transformers:PreTrainedModel._init_weights": "draws one module's random weights",
    "transformers.modeling_utils:remove_tied_weights_from_state_dict": "picks the name that a tied weight is kept by",
    "transformers:PreTrainedModel._keys_to_ignore_on_save": "lists the weights that are not stored",
    "transformers:Trainer._determine_best_metric": "is where the best checkpoint is noted",
    "transformers:Trainer._evaluate": "is preceded by the step's checkpoint",
    "transformers:Trainer._finalize_training": "leaves only the best checkpoint, on every disk",
    "transformers:Trainer._finish_current_push": "lets a push end before a pre-empted run does",
    "transformers:Trainer._get_num_items_in_batch": "counts the targets of a micro-batch",
    "transformers:Trainer._get_output_dir": "is redirected while a checkpoint is written",
    "transformers:Trainer._get_train_sampler": "groups rows by length for the global batch",
    "transformers:Trainer._init_training_state": "says where in the data a run resumes",
    "transformers:Trainer._load_best_model": "loads the best weights on any layout",
    "transformers:Trainer._load_optimizer_and_scheduler": "loads a scheduler that the engine does not hold",
    "transformers:Trainer._load_rng_state": "gives way to the loader's own random states",
    "transformers:Trainer._maybe_log_save_evaluate": "is where ranks meet after callbacks",
    "transformers:Trainer._prepare_for_training": "builds the engine",
    "transformers:Trainer._push_from_checkpoint": "is called once a checkpoint is complete",
    "transformers:Trainer._run_epoch": "keeps the place in the data",
    "transformers:Trainer._save": "writes weights, tokenizer and arguments",
    "transformers:Trainer._save_checkpoint": "writes the files of a checkpoint",
    "transformers:Trainer._save_optimizer_and_scheduler": "has the engine write its shards",
    "transformers:Trainer._track_num_input_tokens": "counts each token once for each TP rank",
    "transformers:Trainer.get_resumed_dataloader": "skips the batches that a checkpoint has seen",
    "transformers:Trainer.get_tp_size": "gives the true global batch",
    "transformers:Trainer.loss_is_scaled_for_ga": "says what a custom loss is a mean of",
}


def check(versions: Mapping[str, str] = VERSIONS, contract: Mapping[str, str] = CONTRACT) -> None:
    """Raise an ImportError that names the first dependency that lacks what we need."""
    for package, wanted in versions.items():
        if not SpecifierSet(wanted).contains(installed := metadata.version(package), prereleases=True):
            raise ImportError(
                f"hf_autotp needs {package}{wanted}, but {installed} is installed. Run: pip install '{package}{wanted}'"
            )
    for name, reason in contract.items():
        module, attributes = name.split(":")
        try:
            reduce(getattr, attributes.split("."), import_module(module))
        except (ImportError, AttributeError) as error:
            package = module.partition(".")[0]
            oldest = versions[package].split(",")[0].removeprefix(">=")
            raise ImportError(
                f"{package} {metadata.version(package)} lacks {module}.{attributes}, which hf_autotp relies on: it "
                f"{reason}. Upgrade hf_autotp, or run: pip install '{package}=={oldest}.*'"
            ) from error
