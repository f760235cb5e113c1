"""Callbacks that watch a run. Our trainers add all by default, and they also work on a stock Trainer with AutoTP."""

from hf_autotp import _upstream  # noqa: F401  First, so that an unsuitable dependency is named before it breaks.
from hf_autotp.callbacks.preemption import PreemptionCallback
from hf_autotp.callbacks.replica_check import ReplicaCheckCallback
from hf_autotp.callbacks.throughput import ThroughputCallback
from hf_autotp.run.preemption import Preempted

__all__ = ["Preempted", "PreemptionCallback", "ReplicaCheckCallback", "ThroughputCallback"]
