"""Decides when ZeRO-2 reduces its gradients. The step and the planner both ask here, and the planner without torch."""


def zero2_reduces_once(dp_size: int, is_offloaded: bool) -> bool:
    """Tells whether ZeRO-2 may reduce once a step instead of once a micro-batch.

    That saves traffic and many launches. It holds full gradients, which at DP 2 is one partition more.
    """
    return dp_size <= 2 and not is_offloaded
