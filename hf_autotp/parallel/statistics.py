"""What is logged of each token's distribution, put together from the ranks' parts of the vocabulary."""

from typing import NamedTuple

from torch import Tensor


class Statistics(NamedTuple):
    """[T] each. Only the entropy has a gradient."""

    entropy: Tensor
    log_sum_of_squares: Tensor  # of the probabilities
    logit_sum: Tensor
    is_likeliest: Tensor  # the target; of equal logits the first counts, as in argmax


def join_parts(parts: Tensor, log_shares: Tensor) -> Statistics:
    """`parts` [n, 5, T] from the kernel `summary`; `log_shares` [n, T], of the probability on each rank."""
    entropy, norm, logit_sum, largest, is_likeliest = parts.unbind(1)
    return Statistics(
        entropy=(log_shares.exp() * (entropy - log_shares)).sum(0),
        log_sum_of_squares=(2 * (log_shares + norm.log())).logsumexp(0),
        logit_sum=logit_sum.sum(0),
        is_likeliest=is_likeliest.gather(0, largest.argmax(0, keepdim=True))[0].bool(),
    )
