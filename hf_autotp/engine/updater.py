"""Takes an engine from backward passes to new weights, in the way of one process's optimizer."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import compress

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.utils import is_model_parallel_parameter
from torch import Tensor

from hf_autotp import _upstream
from hf_autotp.engine.buffers import Buffers, GroupBuffers, PartitionBuffers
from hf_autotp.engine.copies import ReplicatedWeights
from hf_autotp.engine.idleness import Idleness
from hf_autotp.engine.reduction import reduction_for
from hf_autotp.engine.sliced_zero import SlicedZero
from hf_autotp.engine.watch import Watch
from hf_autotp.engine.watched import require_full_loss
from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Mesh
from hf_autotp.overrides import temporarily
from hf_autotp.parallel.collectives import all_reduce
from hf_autotp.parallel.gradients import Division, GradientSums, has_scripts_hook, serving_hooks
from hf_autotp.parallel.layer import shardings_of
from hf_autotp.parallel.matmul.backlog import keeping_backlog
from hf_autotp.parallel.matmul.fp8 import forget_casts


class Updater:
    """Surrounds an engine's backward passes and steps. All ranks must call its methods."""

    def __init__(self, engine: DeepSpeedEngine, mesh: Mesh, gradient_sums: GradientSums, watch: Watch) -> None:
        self._engine, self._mesh, self.watch = engine, mesh, watch
        self._is_zero3 = engine.zero_optimization_stage() == 3
        self.names: dict[Tensor, str] = {weight: name for name, weight in engine.module.named_parameters()}
        self.buffers: Buffers = (PartitionBuffers if self._is_zero3 else GroupBuffers)(engine.optimizer, mesh.dp)
        self.idleness = Idleness(self.buffers)
        self._reduction = reduction_for(engine, self.buffers, self.names, mesh.dp)
        SlicedZero.adopt(engine.optimizer, gradient_sums, self.idleness, self._reduction.leaves_gradients_alone)
        shardings = shardings_of(engine.module)
        self._copies = ReplicatedWeights(self.buffers, shardings, mesh)
        self._unobserved: set[Tensor] = set()  # the weights whose gradient needs none of autograd's hooks
        if self._reduction.leaves_gradients_alone:
            self._unobserved = {weight for weight, each in shardings.items() if not each.spec.has_duplicates}
            self._unobserved.update(weight for weight, each in gradient_sums.items() if each.is_deferred)
        self._frozen = [each for each in self.names if each not in self.buffers.fragments and not each.requires_grad]
        for weight in self._frozen:
            weight.grad = None

        # Within a step:
        self.is_due = False  # whether the last micro-batch has run
        self.is_in_backward = False
        self.clips_first = False  # whether a script that reads the gradients now would find them clipped
        self._used: Collection[Tensor] | None = None  # those with a gradient on any replica, once they are reduced
        self._norm: Tensor | None = None  # to clip by, if the script has seen the gradients

        self._may_be_edited = True  # before the first step, nothing is known
        self._versions = 0
        watch.is_training = True

    @contextmanager
    def backward_pass(self, loss: Tensor, is_last: bool) -> Iterator[None]:
        """Surrounds `engine.backward`."""
        require_full_loss(loss)
        if self._used is not None:
            raise RefusalError("A backward pass cannot follow full_gradients in one step. Call that after the last.")
        self.is_due, self.watch.has_gradients = is_last, True
        with (
            self.watch.paused(),
            temporarily(self, is_in_backward=True),
            serving_hooks(hooked := self._find_hooked()),
            # With one device a process, autograd's device thread adds only the cost of handing work over.
            torch.autograd.set_multithreading_enabled(False),
            self._reduction.backward_pass(loss, is_last),
            keeping_backlog(loss, self._unobserved.difference(hooked)),
        ):
            yield

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Surrounds the `engine.step` that ends a step."""
        engine, zero = self._engine, self._engine.optimizer
        with self.watch.paused(), ExitStack() as stack:
            forget_casts()
            if self._used is not None:  # the script has seen the gradients, and may since have changed weights too
                self._agree_on_edits()
            used, edited = self.reduce(), self._take_edits()
            self.idleness.idle = {weight for weight in self.buffers.fragments if weight not in used}
            self.idleness.steps = engine.global_steps - engine.skipped_steps
            if not self.idleness.is_uniform:
                self._leave_idle_weights_alone(stack)
            if self._norm is not None:
                stack.enter_context(_upstream.with_gradient_norm(zero, self._norm))
            if self._is_zero3:
                stack.enter_context(_upstream.before_regathering(zero, lambda: self._copies.make_equal(edited)))
            yield
            if not self._is_zero3:
                self._copies.make_equal(apart_from=edited)
            if engine.was_step_applied():
                self.idleness.missed.update(self.idleness.idle)
                self._reduction.expect_idle(self.idleness.missed)
            self._versions, self._may_be_edited = self._count_versions(), False
        self._used = self._norm = None
        self.is_due = self.clips_first = self.watch.has_gradients = False

    def reduce(self) -> Collection[Tensor]:
        """Completes the step's gradients, unless that is done, and returns the weights that have one on any replica."""
        if self._used is not None:
            return self._used
        self._mesh.barrier("take the optimizer's step")
        own, trained = self._reduction.used(), list(self.buffers.fragments)
        flags = [weight in own for weight in trained] + [weight.grad is not None for weight in self._frozen]
        *flags, self._may_be_edited = self._mesh.any([*flags, self._is_touched()])
        for weight in compress(self._frozen, flags[len(trained) :]):
            raise RefusalError(
                f"{self.names[weight]} was frozen when training began, so ZeRO has no state for it, and now it has a "
                "gradient. Leave it trainable until then, and freeze it in on_train_begin or after initialize: it can "
                "then be thawed at any step."
            )
        self._used = set(compress(trained, flags))
        self._engine.optimizer.set_gradient_accumulation_boundary(True)
        self._reduction.finish(self._used)
        return self._used

    def has_gradients(self) -> bool:
        with self.watch.paused():
            return bool(self._reduction.used())

    def drop_gradients(self) -> None:
        """Has the step leave all weights alone, as after a `zero_grad`. Its norm is still logged."""
        with self.watch.paused():
            self._keep_norm()
        self._used = ()

    def take_edits(self) -> None:
        """Brings a script's changes to the weights into their master copies, as each step does."""
        with self.watch.paused():
            self._agree_on_edits()
            self._take_edits()

    def after_restore(self, missed: Mapping[str, int]) -> None:
        """Takes on a checkpoint's step counts, and makes the copies equal, which a stock one's need not be."""
        self._copies.make_equal()
        self.idleness.missed = Counter({weight: missed[name] for weight, name in self.names.items() if name in missed})
        self._reduction.expect_idle(self.idleness.missed)

    def missed_by_name(self) -> dict[str, int]:
        return {self.names[weight]: count for weight, count in self.idleness.missed.items()}

    def gradient_divisor(self) -> float:
        """Returns the number that ZeRO's gradients are divided by to be what one process would have now."""
        scale, clip = float(self._engine.optimizer.loss_scale), self._engine.gradient_clipping()
        if not self.clips_first:
            return scale
        norm = self._keep_norm()
        return scale * max(1.0, (float(norm) / scale + 1e-6) / clip) if clip > 0 else scale

    def note_changed_gradients(self) -> None:
        if not self.clips_first:  # under offload, DeepSpeed has taken the norm during backward
            self._norm = self._gradient_norm()

    def _keep_norm(self) -> Tensor:
        """Returns the norm that the step will clip by and log, whatever the script does to the gradients from now."""
        if self._norm is None:
            self._norm = self._gradient_norm()
        return self._norm

    def _gradient_norm(self) -> Tensor:
        mesh, squares = self._mesh, torch.zeros((), dtype=torch.float64, device=self._mesh.device)
        for weight in self.reduce():
            if mesh.tp.rank == 0 or is_model_parallel_parameter(weight):
                squares += self.buffers.gradient(weight).to(mesh.device).norm(dtype=torch.float64).square()
        return all_reduce(all_reduce(squares, mesh.tp), mesh.dp).sqrt().float()

    def _find_hooked(self) -> dict[Tensor, Division]:
        """Agrees on the weights whose gradient a script has hooked, since a logger may hook one rank's alone."""
        divisions = self.watch.divisions
        return dict(compress(divisions.items(), self._mesh.tp.any([*map(has_scripts_hook, divisions), False])))

    def _leave_idle_weights_alone(self, stack: ExitStack) -> None:
        zero = self._engine.optimizer
        self.idleness.require_countable(zero.optimizer, self.names)
        if isinstance(zero, SlicedZero):  # which asks for itself
            return
        for optimizer in filter(None, (zero.optimizer, getattr(zero, "backup_optimizer", None))):
            stack.enter_context(self.idleness.applied_to(optimizer))
        if self._is_zero3:
            stack.enter_context(_upstream.stepping_before_copying(zero))

    def _agree_on_edits(self) -> None:
        self._mesh.barrier("look for changed weights")
        (self._may_be_edited,) = self._mesh.any([self._is_touched()])

    def _take_edits(self) -> Collection[Tensor]:
        """Returns the weights whose copies the script has made differ."""
        if not self._may_be_edited:
            return ()
        edited = self._copies.find_edited(self.names)
        self.buffers.take_edits()
        return edited

    def _is_touched(self) -> bool:
        """Tells whether anything but the engine may have written to this rank's weights since the last step."""
        return self._may_be_edited or self.watch.has_lent_values or self._count_versions() != self._versions

    def _count_versions(self) -> int:
        return sum(map(_upstream.version_of, self.buffers.fragments))
