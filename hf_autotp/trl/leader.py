"""Runs a script's code once for each TP group: on its first rank, the leader, while the others wait.

The others take part only in the leader's joint calls, which need all shards of a model. Whatever they get from the
leader comes with its random states, so that the group goes on drawing the same numbers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from hf_autotp.errors import RefusalError
from hf_autotp.mesh import Group, Mesh
from hf_autotp.rng import get_rng_states, set_rng_states

T = TypeVar("T")


class _JointCall(NamedTuple):
    number: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Outcome(NamedTuple):
    result: Any
    failure: Exception | None


def run_on_leader(mesh: Mesh, task: str, action: Callable[..., T], joint: Sequence[Callable[..., Any]] = ()) -> T:
    """Calls `action` on each leader, and gives its result to the group. All ranks must call it, and all raise alike.

    Args:
        task: What `action` does, for messages.
        action: Is given a stand-in for each of `joint`, which makes that call on all ranks of the group.
    """
    link = _Link(mesh, f"wait while a TP group's first rank alone {task}", joint)
    return link.lead(action) if mesh.tp.rank == 0 else link.follow()


class _Link:
    def __init__(self, mesh: Mesh, operation: str, joint: Sequence[Callable[..., Any]]) -> None:
        self._mesh, self._operation, self._joint = mesh, operation, joint
        self._is_in_joint_call = False

    def lead(self, action: Callable[..., Any]) -> Any:
        try:
            result = action(*(partial(self._call_jointly, number) for number in range(len(self._joint))))
        except Exception as error:
            if self._is_in_joint_call:  # in which the others have raised too
                raise
            failure = _as_told_by(self._mesh.rank, error)
            if (cause := self._finish(None, failure)) and cause is not failure:
                raise cause from None
            raise
        if cause := self._finish(result, None):
            raise cause
        return result

    def follow(self) -> Any:
        while isinstance(message := self._pass_on(None), _JointCall):
            self._joint[message.number](*message.args, **message.kwargs)
        if message.failure:
            raise message.failure
        return message.result

    def _call_jointly(self, number: int, /, *args: Any, **kwargs: Any) -> Any:
        self._pass_on(_JointCall(number, args, kwargs))
        self._is_in_joint_call = True
        result = self._joint[number](*args, **kwargs)
        self._is_in_joint_call = False
        return result

    def _finish(self, result: Any, failure: Exception | None) -> Exception | None:
        """Tells the group of the result, or of the leaders' first failure, which it returns."""
        dp = self._mesh.dp
        # A leader that fails leaves the others in a gather, where they then fail too. The first is one that has waited.
        own = self._meet(dp), failure
        reports = dp.all_gather(own)
        reports[dp.rank] = own  # and not its copy
        failures = [each for _, each in sorted(reports, key=lambda report: not report[0]) if each]
        return self._pass_on(_Outcome(result, failures[0] if failures else None)).failure

    def _pass_on(self, message: Any) -> Any:
        """Returns the leader's message."""
        tp, device = self._mesh.tp, self._mesh.device
        self._meet(tp)
        message, states = tp.broadcast(lambda: (message, get_rng_states(device)))
        set_rng_states(states, device)
        return message

    def _meet(self, group: Group) -> bool:
        """Waits for the group, and tells whether a rank came with another operation first, which has raised there."""
        strays = 0
        while len(set(group.announce(self._operation))) > 1:
            strays += 1
        return strays > 0


def _as_told_by(rank: int, error: Exception) -> Exception:
    """Returns an error for the other ranks. A script's own may not survive pickling."""
    if isinstance(error, RefusalError):
        return RefusalError(str(error))
    return RuntimeError(f"Rank {rank} failed with {type(error).__name__}: {error}")
