"""The gated delta rule in plain PyTorch, for a machine without flash-linear-attention.

transformers' own form launches some fifty kernels for each chunk of a row, forward and backward, and its backward pass
fills a whole row's gradient for each. Here all is batched over the chunks, except one matmul that carries the state:

    state[c + 1] = transition[c] @ state[c] + written[c]
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

_CHUNK = 64  # tokens
_EPS = 1e-6  # under the root of a query's or a key's length


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns each token's output [rows, positions, heads, V], and the last state [rows, heads, K, V] in fp32.

    Args:
        query: [rows, positions, key heads, K], like `key`. Both are scaled to a length of 1 here.
        value: [rows, positions, heads, V].
        log_decay: [rows, positions, heads], like `beta`.
        state: That before the first token, or None for zeros.
    """
    (rows, positions, heads, _), dtype = value.shape, query.dtype
    query, key = (_unit(_in_chunks(each)) for each in (query, key))  # [chunks, rows, heads, C, K]
    query, key = (each.repeat_interleave(heads // each.size(2), 2) for each in (query * key.size(-1) ** -0.5, key))
    value, beta = _in_chunks(value), _in_chunks(beta[..., None])
    since_start = _in_chunks(log_decay[..., None]).cumsum(-2)  # of the chunk
    is_later = torch.ones(_CHUNK, _CHUNK, dtype=torch.bool, device=key.device).triu(1)
    between = (since_start - since_start.mT).masked_fill(is_later, -torch.inf).exp()  # the decay from token to token

    # What each token writes is `fresh - recall @ state`, by the state at the start of its chunk.
    overlap, start_decay = (beta * key) @ key.mT * between, since_start.exp()
    solved = torch.linalg.solve_triangular(
        overlap, beta * torch.cat([value, start_decay * key], -1), upper=False, unitriangular=True
    )
    sizes = [value.size(-1), key.size(-1)]
    written, erased = ((key * (since_start[..., -1:, :] - since_start).exp()).mT @ solved).split(sizes, -1)
    transitions = start_decay[..., -1:, :] * torch.eye(key.size(-1), device=key.device) - erased

    states = [written.new_zeros(written.shape[1:]).flatten(0, 1) if state is None else state.float().flatten(0, 1)]
    for transition, addend in zip(transitions.flatten(1, 2), written.flatten(1, 2), strict=True):
        states.append(torch.baddbmm(addend, transition, states[-1]))
    at_start = torch.stack(states[:-1]).unflatten(1, (rows, heads))

    from_chunk, recalled = ((query @ key.mT * between) @ solved).split(sizes, -1)
    output = from_chunk + (start_decay * query - recalled) @ at_start
    output = output.permute(1, 0, 3, 2, 4).to(dtype, memory_format=torch.contiguous_format).flatten(1, 2)
    return output[:, :positions], states[-1].unflatten(0, (rows, heads))


def _in_chunks(tensor: Tensor) -> Tensor:
    """Cuts [rows, positions, heads, D] into [chunks, rows, heads, C, D] in fp32. Zeros pad it, and write nothing."""
    if missing := -tensor.size(1) % _CHUNK:
        tensor = pad(tensor, (0, 0, 0, 0, 0, missing))
    by_chunk = tensor.unflatten(1, (-1, _CHUNK)).permute(1, 0, 3, 2, 4)
    return by_chunk.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + _EPS).rsqrt()
