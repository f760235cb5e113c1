"""The private and recent names that we rely on in torch, DeepSpeed, transformers and accelerate, with the reasons.

Each table maps an owner, `module` or `module:Class`, to its entries:

    name              an attribute of the owner
    name(a, b)        a function with these parameters, and defaults for any others
    name(a, *, b)     `b` is passed by keyword, wherever it stands
    name(a, ...)      further parameters are passed on as they come
    self.name         an attribute that the class's methods set, on an instance or on a tensor
"""

import inspect
from collections.abc import Iterator, Mapping
from enum import StrEnum
from functools import cache
from importlib import metadata
from pkgutil import resolve_name
from types import CodeType, FunctionType

from packaging.specifiers import SpecifierSet

from hf_autotp.log import logger

Contract = Mapping[str, Mapping[str, str]]

VERSIONS = {
    "torch": ">=2.11",
    "deepspeed": ">=0.20.3,<0.21",
    "transformers": ">=5.16.1,<6",
    "accelerate": ">=1.13,<2",
}

_HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_ZERO_BUFFERS = """averaged_gradients bit16_groups bit16_groups_flat params_in_partition round_robin_bit16_groups
    round_robin_bit16_offsets single_partition_of_fp32_groups"""
_ZERO3_BUFFERS = "fp16_groups fp16_partitioned_groups_flat fp32_partitioned_groups_flat"

REQUIRED: Contract = {
    "torch": {
        "_assert_async": "rejects a token outside the vocabulary without waiting for the GPU",
        "_has_compatible_shallow_copy_type": "is asked of a deferred weight by `Module.to`",
        "_scaled_mm": "multiplies in FP8, into a given tensor",
    },
    "torch.ops:aten.mm.default": {"_schema": "tells whether an operation would change a compressed tensor"},
    "torch._C": {
        "DisableTorchFunctionSubclass": "lets a deferred or guarded tensor act as a plain one",
        "_current_graph_task_id": "tells whether a backward pass is running, and which",
        "_disabled_torch_function_impl": "keeps the results of a compressed tensor's operations plain",
    },
    "torch:Tensor": {
        "_make_wrapper_subclass": "makes a compressed tensor, which has no storage",
        "_backward_hooks": "holds a script's gradient hooks, which are given full gradients",
        "_make_subclass": "makes a deferred tensor",
        "_post_accumulate_grad_hooks": "holds the hooks that would find a shard in .grad",
        "_version": "tells whether a tensor was changed in place",
    },
    "torch:TypedStorage": {"self._untyped_storage": "holds the bytes that a checkpoint stores of a tensor"},
    "torch._dynamo.config": {"nontraceable_tensor_subclasses": "keeps deferred logits out of a compiled graph"},
    "torch._dynamo:OptimizedModule": {
        "self._orig_mod": "is the module inside a compiled one",
        "self.dynamo_ctx": "compiles with the script's options",
    },
    "torch.optim:Optimizer": {
        "self._optimizer_step_post_hooks": "would be given flat slices",
        "self._optimizer_step_pre_hooks": "would be given flat slices",
    },
    "torch.nn:Parameter": {"self._is_param": "marks a deferred tensor as a parameter"},
    "torch.nn:Module": {
        "_save_to_state_dict(destination, prefix, keep_vars)": "would quantize a deferred 4-bit weight",
        "_call_impl": "is what `Module.compile` compiles",
        "_compiled_call_impl": "is where it keeps the result",
        **{f"self.{table}": "holds hooks that fused ops must not skip" for table in _HOOK_TABLES},
    },
    "torch.nn.modules.module": {f"_global{table}": "holds hooks on all modules" for table in _HOOK_TABLES},
    "torch.utils._python_dispatch": {"TorchDispatchMode": "keeps attention's output for a checkpoint's replay"},
    "torch.utils._pytree": dict.fromkeys(["tree_leaves", "tree_map_only"], "finds our tensors among some operands"),
    "torch.distributed:ProcessGroup": {
        "_allgather_base": "gathers tokens without checks that take longer than the call",
        "_reduce_scatter_base": "scatters tokens in the same way",
    },
    "torch.distributed.distributed_c10d": {"_set_pg_timeout(timeout, group)": "applies the user's ddp_timeout"},
    "deepspeed:DeepSpeedEngine": {
        "_copy_recovery_script(save_path)": "is switched off, since the script cannot read TP shards",
        "_do_optimizer_sanity_check(basic_optimizer)": "is the last call before ZeRO flattens the parameter groups",
        "_get_param_fragment_func(param)": "gives the values of a quantized partition",
        "_get_zero_param_shapes()": "gives the order of the weights in ZeRO's flat buffers",
        "_keeps_params_in_fp32()": "would let only ZeRO-3 keep fp32 weights among 16-bit ones",
        "_write_latest_tag(save_dir, tag)": "is put off until a failure of it cannot hang the other ranks",
        "self.ds_autotp_parsed": "keeps the engine from sharding a model again",
    },
    "deepspeed.checkpoint.affine": {"ParamAffineMap": "is the checkpoints' description of a shard"},
    "deepspeed.comm.torch": {"build_shm_op()": "is switched off on CPU, where it can hang or crash"},
    "deepspeed.module_inject.layers:TensorParallel_Layer": {
        "_mark_uc_metadata()": "describes a shard to checkpoints",
        "_set_param_uc_meta(param, *, partition_type, partition_sizes, affine_map)": "does so for one parameter",
        "_tp_partition(params_list)": "is refused: it cuts a weight in place",
    },
    "deepspeed.module_inject.tp_shard:AutoTPMeta": {"training": "keeps sharded weights trainable"},
    "deepspeed.runtime.config": {
        "_REMOVED_TOP_LEVEL_CONFIG_KEYS": "tells a removed key from a misspelt one",
        "_REMOVED_ZERO_CONFIG_KEYS": "tells a removed key from a misspelt one",
    },
    "deepspeed.runtime.tensor_parallel.init_utils": {"_TP_MODEL_INIT_ARGS": "ties a process to one engine's dtype"},
    "deepspeed.runtime.zero:Init": {
        "_convert_to_zero_parameters(param_list)": "partitions one parameter",
        "self.ds_id": "marks a parameter as partitioned",
        "self.ds_persist": "keeps a small parameter gathered",
        "self.ds_process_group": "is the group that a parameter is partitioned over",
        "self.ds_shape": "is a partitioned parameter's shape",
        "self.ds_tensor": "is a rank's partition of a parameter",
    },
    "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer": {
        "finalize_gradient_accumulation_boundary()": "ends a step whose last micro-batch had no backward pass",
        "get_gradient_for_reduction(param)": "tells whether a weight has a gradient",
        "overlapping_partition_gradients_reduce_epilogue()": "ends a backward pass's reductions",
        "process_gradients(param, i)": "would reduce gradients in the order of each replica's own backward pass",
        "reduce_gradients(pipeline_parallel)": "reduces all gradients at once",
        "scaled_global_norm(norm_type)": "gives the norm to clip by",
        "setup_buckets()": "readies the reduction",
        "self._grad_acc_hooks": "are removed where gradients are reduced once a step",
        **{f"self.{name}": "describes the flat buffers" for name in _ZERO_BUFFERS.split()},
    },
    "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3": {
        "_can_copy_back_from_cpu_adam(sub_group_id)": "steps a whole buffer, which idle weights rule out",
        "_create_fp16_sub_groups(params_group)": "must make as many groups on each TP rank",
        "_get_norm_groups()": "gives the norm to clip by",
        "_post_step(timer_names)": "gathers the small weights, whose copies must be equal by then",
        "self._grad_acc_hooks": "are removed with the engine, and ours with them",
        **{f"self.{name}": "describes the flat buffers" for name in _ZERO3_BUFFERS.split()},
    },
    "deepspeed.utils.groups": {
        "_TENSOR_MODEL_PARALLEL_GROUP": "tells the callbacks a stock Trainer's TP size",
        "_ZERO_PARAM_INTRA_PARALLEL_GROUP": "is hpZ's group, which must not mix TP ranks",
        "_init_tp_mesh_device(tensor_model_parallel_size)": "makes the TP and DP groups before the engine exists",
    },
    "datasets:Dataset": {"self._indices": "tells which rows of its table a filter or a selection has left"},
    "datasets:IterableDataset": {"self._distributed": "tells of a stream that is already split by node"},
    "accelerate:Accelerator": {"self._models": "tells evaluation that the model needs no engine"},
    "accelerate:DeepSpeedPlugin": {"select(_from_accelerator_state)": "puts a trainer's own config in force"},
    "accelerate.state:AcceleratorState": {"_shared_state": "is restored for each trainer"},
    "accelerate.state:GradientState": {
        "_add_dataloader(dataloader)": "tells evaluation which loader is running",
        "_remove_dataloader(dataloader)": "tells evaluation which loader is running",
    },
    "accelerate.state:PartialState": {"_shared_state": "is told of CPU ranks, and restored for each trainer"},
    "transformers:PreTrainedConfig": {
        "_attn_implementation": "tells the planner whether attention keeps its scores",
        "_experts_implementation": "tells whether experts run on grouped matmuls",
    },
    "transformers.models.gpt_oss.modeling_gpt_oss:GptOssExperts": {
        "_apply_gate(gate_up)": "is the activation of any family's fused experts",
    },
    "transformers:PreTrainedModel": {
        "_from_config(config, ...)": "builds a model of a given class",
        "_init_weights(module)": "draws one module's random weights",
        "_keys_to_ignore_on_save": "lists the weights that are not stored",
        "_hf_peft_config_loaded": "tells a model that saves only its adapters",
        "self._gradient_checkpointing_func": "checkpoints a layer, and is wrapped to offload what that keeps",
        "self._is_hf_initialized": "keeps a quantized layer from being initialised",
        "should_save_on_this_rank(is_main_process)": "would have only the first rank write",
    },
    "transformers:Trainer": {
        "_clip_grad_norm(model)": "is left to the engine's step",
        "_determine_best_metric(...)": "is where the best checkpoint is noted",
        "_evaluate(trial, ignore_keys_for_eval, skip_scheduler)": "is preceded by the step's checkpoint",
        "_finalize_training(...)": "sums up the loss, and leaves only the best checkpoint",
        "_finish_current_push()": "lets a push end before a pre-empted run does",
        "_get_grad_norm(model, grad_norm)": "is left to the engine's step",
        "_get_num_items_in_batch(batch_samples, device)": "counts the targets of a micro-batch",
        "_get_output_dir(trial)": "is redirected while a checkpoint is written",
        "_get_train_sampler(...)": "groups rows by length for the global batch",
        "_init_training_state(max_steps, num_update_steps_per_epoch, num_train_epochs, ...)": "finds where to resume",
        "_load_best_model()": "loads the best weights on any layout",
        "_load_optimizer_and_scheduler(checkpoint)": "loads a scheduler that the engine does not hold",
        "_load_rng_state(checkpoint)": "gives way to the loader's own random states",
        "_maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval, start_time)": (
            "ends a step"
        ),
        "_prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)": "builds the engine",
        "_prepare_input(data)": "would round a whole batch to 16 bits",
        "_push_from_checkpoint(checkpoint_folder)": "is called once a checkpoint is complete",
        "_run_epoch(*, model, epoch, train_dataloader, trial, ignore_keys_for_eval, start_time, ...)": (
            "keeps the place in the data"
        ),
        "_save(output_dir, state_dict)": "writes weights, tokenizer and arguments",
        "_save_checkpoint(model, trial)": "writes the files of a checkpoint",
        "_save_optimizer_and_scheduler(output_dir)": "has the engine write its shards",
        "_track_num_input_tokens(inputs)": "counts each token once for each TP rank",
        "get_tp_size()": "gives the true global batch",
        "save_model(output_dir, _internal_call)": "writes the full weights",
        "self._created_lr_scheduler": "tells a scheduler that was passed in from the trainer's own",
        "self._tr_loss": "is the sum of the losses since the last log",
    },
    "transformers.trainer": {"skip_first_batches": "skips the batches that a checkpoint has seen"},
    "transformers.conversion_mapping": {"get_model_conversion_mapping(model)": "says how a family stores its weights"},
    "transformers.core_model_loading": {
        "_materialize_copy(tensor, device, dtype)": "reads one stored tensor, which we defer",
        "revert_weight_conversion(model, state_dict)": "gives weights their stored names and shapes",
        "self._weight_conversions": "lists the conversions that a model was loaded with",
    },
    "transformers.core_model_loading:WeightConverter": {"materialize_tensors()": "gives the parts of a fused weight"},
    "transformers.integrations.hub_kernels": {"is_torchdynamo_exporting": "has a mixer take its plain form"},
    "transformers.modeling_utils": {
        "convert_and_load_state_dict_in_model(model, state_dict, load_config, ...)": "tells of a quantizer",
        "caching_allocator_warmup(model, expanded_device_map, hf_quantizer)": "would reserve a whole model's memory",
        "check_and_set_device_map(device_map)": "would let a framework put a whole model on each GPU",
        "is_deepspeed_zero3_enabled()": "decides whether from_pretrained uses zero.Init",
        "remove_tied_weights_from_state_dict(state_dict, model)": "picks the name that a tied weight is kept by",
    },
}


class Speedup(StrEnum):
    """An optimization that a run can do without: it then gives the same result in more time or memory."""

    SLICED_ZERO = "ZeRO's step in slices"
    ONE_REDUCTION = "one gradient reduction a step under ZeRO-2"
    PLAIN_ROWS = "forward passes that do not wait for the GPU"
    HEAD_START = "a head start for collectives that run beside a matmul"


_ZERO_SETTINGS = """clip_grad communication_data_type compute_grad_norm cpu_offload device has_moe_layers optimizer
    overlap_comm partition_gradients torch_autocast_enabled use_separate_grad_accum"""
_ZERO_RANKS = "dp_process_group model_parallel_rank partition_count real_dp_process_group"

OPTIONAL: Mapping[Speedup, Contract] = {
    Speedup.SLICED_ZERO: {
        "torch": {"_foreach_copy_": "casts many gradients in one kernel", "_foreach_norm": "takes their norms in one"},
        "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer": {
            "_get_preflattened_grad_partition(group_idx)": "is where a step would copy all its gradients",
            "_gradient_stream_safety_enabled()": "orders streams for each gradient, needless after backward",
            "_lazy_init_hp_params_optimizer_state()": "links the optimizer's state to the weights after a step",
            "_model_parallel_all_reduce(tensor, op)": "sums the gradient norm over the TP group",
            "_optimizer_step(group_no)": "steps a slice at a time",
            "check_overflow(partition_gradients)": "would pass over the gradients once more",
            "destroy()": "gives the gradient sums back to their hooks",
            "loss_scale": "is divided out of the gradients",
            "reduce_independent_p_g_buckets_and_remove_grads(param, i)": "would copy each gradient into a bucket",
            "unscale_and_clip_grads(grad_groups_flat, total_norm)": "leaves the division to each slice",
            "self._zero_padding": "marks the padding among a partition's gradients",
            **{f"self.{name}": "is a setting that the step follows" for name in _ZERO_SETTINGS.split()},
            **{f"self.{name}": "describes the ranks that share a step" for name in _ZERO_RANKS.split()},
        },
    },
    Speedup.ONE_REDUCTION: {
        "deepspeed:DeepSpeedEngine": {"self.enable_backward_allreduce": "keeps a backward pass from reducing"},
    },
    Speedup.HEAD_START: {"torch.cuda": {"_sleep(cycles)": "holds a matmul back while a collective starts"}},
    Speedup.PLAIN_ROWS: {
        "transformers.masking_utils": {"find_packed_sequence_indices(position_ids)": "waits for the GPU"},
    },
}


def check(versions: Mapping[str, str] = VERSIONS, contract: Contract = REQUIRED, user: str = "hf_autotp") -> None:
    """Raises an ImportError that names the first dependency that lacks what we need."""
    for package, wanted in versions.items():
        if not SpecifierSet(wanted).contains(installed := metadata.version(package), prereleases=True):
            raise ImportError(
                f"{user} needs {package}{wanted}, but {installed} is installed. Run: pip install '{package}{wanted}'"
            )
    for package, breach, reason in _breaches(contract):
        way_out = "Upgrade hf_autotp"
        if package in versions:
            oldest = versions[package].split(",")[0].removeprefix(">=")
            way_out += f", or run: pip install '{package}=={oldest}.*'"
        raise ImportError(f"{breach}, which hf_autotp relies on: it {reason}. {way_out}")


@cache
def is_available(speedup: Speedup) -> bool:
    """Tells whether the installed libraries have all that `speedup` needs, and logs it once if they do not."""
    for _, breach, _ in _breaches(OPTIONAL[speedup]):
        logger.warning("hf_autotp: %s, so this run goes without %s.", breach, speedup)
        return False
    return True


def _breaches(contract: Contract) -> Iterator[tuple[str, str, str]]:
    """Yields the package, a description and the reason of each entry that the installed libraries do not meet."""
    for owner, entries in contract.items():
        path = owner.replace(":", ".")
        package = path.partition(".")[0]
        for entry, reason in entries.items():
            if not _is_met(owner, entry):
                yield package, f"{package} {resolve_name(package).__version__} lacks {path}.{entry}", reason


def _is_met(owner: str, entry: str) -> bool:
    name, has_signature, parameters = entry.removesuffix(")").partition("(")
    try:
        if name.startswith("self."):
            return name.removeprefix("self.") in _names_used_in(resolve_name(owner))
        member = getattr(resolve_name(owner), name)
    except (ImportError, AttributeError):
        return False
    return not has_signature or _takes(member, parameters)


def _takes(function: object, expected: str) -> bool:
    """Tells whether `function` has the parameters that an entry lists."""
    if not callable(function):
        return False
    actual = {name: each for name, each in inspect.signature(function).parameters.items() if name != "self"}
    if any(each.kind is each.VAR_POSITIONAL for each in actual.values()):  # a script's wrapper, which takes anything
        return True
    leading, _, by_keyword = (part.replace(",", " ").split() for part in expected.removesuffix("...").partition("*"))
    if list(actual)[: len(leading)] != leading or not actual.keys() >= set(by_keyword):
        return False
    others = [each for name, each in actual.items() if name not in (*leading, *by_keyword)]
    are_optional = all(each.default is not each.empty or each.kind is each.VAR_KEYWORD for each in others)
    return are_optional or expected.endswith("...")


def _names_used_in(owner: object) -> set[str]:
    """Returns the attribute names and the strings in the code of a module's functions, or a class's and its bases'."""
    members = (member for scope in getattr(owner, "__mro__", [owner]) for member in vars(scope).values())
    functions = (inspect.unwrap(member) for member in members if isinstance(member, FunctionType | staticmethod))
    pending = [function.__code__ for function in functions if hasattr(function, "__code__")]
    names: set[str] = set()
    while pending:
        code = pending.pop()
        names.update(code.co_names, (constant for constant in code.co_consts if isinstance(constant, str)))
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return names
