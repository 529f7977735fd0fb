"""A linear-chain conditional random field (Lafferty et al. 2001).

score(tags) = start[tags[0]] + sum_t emissions[t, tags[t]] + sum_t transitions[tags[t], tags[t + 1]] + end[tags[-1]]

Emissions are (sentences, steps, tags), padded, and `mask` (sentences, steps) marks the words. No sentence is empty.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from skctx._utils.batching import split_batches
from skctx._utils.ragged import compute_offsets, expand_ranges

_MAX_STEP_SCORES = 2**20
_MAX_PADDED_SCORES = 2**22
_FORBIDDEN = -1e9  # finite, so that a tag set with no valid path still decodes


class CRF(nn.Module):
    def __init__(self, tag_count: int) -> None:
        super().__init__()
        # [i, j] scores tag j after tag i. The last row is the start, and the last column the end.
        self.transitions = nn.Parameter(torch.zeros(tag_count + 1, tag_count + 1))

    def compute_log_likelihood(self, emissions: Tensor, tags: Tensor, mask: Tensor) -> Tensor:
        """(sentences,)"""
        boundary = emissions.shape[2]
        path = nn.functional.pad(tags.masked_fill(~mask, boundary), (1, 1), value=boundary)
        transition = self.transitions[path[:, :-1], path[:, 1:]] * nn.functional.pad(mask, (1, 0), value=True)
        emission = emissions.gather(2, tags[..., None])[..., 0] * mask
        return transition.sum(1) + emission.sum(1) - compute_log_partition(emissions, mask, self.transitions)

    def constrain_transitions(self, allowed: np.ndarray) -> Tensor:
        """The transitions for decoding, in float64 on the CPU. Training is unconstrained, to accept invalid tags."""
        return self.transitions.detach().cpu().double().masked_fill(~torch.from_numpy(allowed), _FORBIDDEN)


def compute_log_partition(emissions: Tensor, mask: Tensor, transitions: Tensor) -> Tensor:
    """logsumexp of the scores of all paths: (sentences,)."""
    (alpha,) = deque(_iter_forward_scores(emissions, mask, transitions), maxlen=1)
    return (alpha + transitions[:-1, -1]).logsumexp(1)


def _iter_forward_scores(emissions: Tensor, mask: Tensor, transitions: Tensor) -> Iterator[Tensor]:
    """For each step, logsumexp of the scores of the paths that end in each tag: (sentences, tags)."""
    first, *rest = emissions.unbind(1)
    inner = transitions[:-1, :-1]
    yield (alpha := transitions[-1, :-1] + first)
    for step, is_word in zip(rest, mask[:, 1:, None].unbind(1), strict=True):
        yield (alpha := torch.where(is_word, (alpha[:, :, None] + inner).logsumexp(1) + step, alpha))


def compute_marginals(
    emissions: Tensor, mask: Tensor, transitions: Tensor, backward_scores: Tensor | None = None
) -> Tensor:
    """Each word's probability of each tag, by the forward-backward algorithm: (sentences, steps, tags).

    `backward_scores`, of the same shape, receives logsumexp of the scores of the paths from each word and tag on.
    """
    result = torch.empty_like(emissions)
    for batch in _split_sentences(emissions):
        for step, alpha in enumerate(_iter_forward_scores(emissions[batch], mask[batch], transitions)):
            result[batch, step] = alpha
        beta = transitions[:-1, -1].expand_as(alpha)
        for step in reversed(range(emissions.shape[1])):
            result[batch, step] = (result[batch, step] + beta).softmax(1)
            scores = emissions[batch, step] + beta
            if backward_scores is not None:
                backward_scores[batch, step] = scores
            beta = torch.where(mask[batch, step, None], (transitions[:-1, :-1] + scores[:, None]).logsumexp(2), beta)
    return result


def decode_viterbi(emissions: Tensor, mask: Tensor, transitions: Tensor) -> Tensor:
    """The tags of highest score, by the Viterbi algorithm: (sentences, steps)."""
    identity = torch.arange(emissions.shape[2], device=emissions.device)  # padding repeats the last word's tag
    pointers, paths = identity.new_empty(emissions.shape), identity.new_empty(mask.shape)
    for batch in _split_sentences(emissions):
        best = transitions[-1, :-1] + emissions[batch, 0]
        for step in range(1, emissions.shape[1]):
            scores, previous = (best[:, :, None] + transitions[:-1, :-1]).max(1)
            is_word = mask[batch, step, None]
            best = torch.where(is_word, scores + emissions[batch, step], best)
            pointers[batch, step] = torch.where(is_word, previous, identity)
        paths[batch, -1] = (best + transitions[:-1, -1]).argmax(1)
    for step in reversed(range(1, emissions.shape[1])):
        paths[:, step - 1] = pointers[:, step].gather(1, paths[:, step, None])[:, 0]
    return paths


def decode_allowed(logits: np.ndarray, lengths: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """(words, tags) -> (words,): each sentence's tags of highest summed `logits` whose transitions are `allowed`.

    The Viterbi algorithm runs only for the sentences in which the words' own best tags are not allowed.
    """
    best, starts = logits.argmax(1), compute_offsets(lengths)[:-1]
    path = np.insert(best, np.append(starts, len(best)), len(allowed) - 1)  # with a boundary around each sentence
    is_forbidden = ~allowed[path[:-1], path[1:]]
    invalid = np.unique(np.arange(len(lengths)).repeat(lengths + 1)[is_forbidden])
    invalid = invalid[np.argsort(-lengths[invalid])]
    transitions = torch.from_numpy(np.where(allowed, 0.0, _FORBIDDEN))
    for batch in split_batches(lengths[invalid] * logits.shape[1], _MAX_PADDED_SCORES, padded=True):
        word_counts = lengths[invalid[batch]]
        indices = expand_ranges(starts[invalid[batch]], word_counts)
        mask = np.arange(word_counts[0]) < word_counts[:, None]
        emissions = np.zeros((*mask.shape, logits.shape[1]))
        emissions[mask] = logits[indices]
        best[indices] = decode_viterbi(torch.from_numpy(emissions), torch.from_numpy(mask), transitions).numpy()[mask]
    return best


def _split_sentences(emissions: Tensor) -> Iterator[slice]:
    """Bound the (sentences, tags, tags) scores of a decoding step.

    Callers preallocate outputs: small tensors that outlive a step would fragment the heap.
    """
    return split_batches([emissions.shape[2] ** 2] * len(emissions), _MAX_STEP_SCORES)
