"""ELMo's network with the output layers of a language model, and its files."""

import json
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from skctx._utils.devices import to_device
from skctx._utils.ragged import Ragged, expand_ranges
from skctx.models.checkpoint import Checkpoint, read_json
from skctx.models.elmo.files import import_h5py
from skctx.models.elmo.network import BiLM
from skctx.models.loading import load_elmo

OBJECTIVES = ("bidirectional", "forward", "context")
WORD_LENGTH = 50  # in bytes, with the two boundary characters
_OUTPUT_GROUP = "skctx_output"  # of the HDF5 file. Other readers of ELMo's format ignore it.
_CUTOFFS = (2_000, 10_000, 50_000, 200_000)  # of the adaptive softmax (Grave et al. 2017), by frequency rank
_CLUSTER_SHRINKAGE = 1.5  # each cluster of rarer words reads a projection that is this many times smaller
_FILTER_SHARES = (1, 1, 2, 4, 4, 4)  # by width, in quarters of the projection size


def build_options(objective: str, hidden_size: int, projection_size: int, layer_count: int) -> dict[str, Any]:
    """The content of ELMo's options file."""
    filters = [[width, max(1, share * projection_size // 4)] for width, share in enumerate(_FILTER_SHARES, start=1)]
    characters = {"activation": "relu", "embedding": {"dim": 16}, "filters": filters, "n_highway": 1}
    lstm = {"dim": hidden_size, "projection_dim": projection_size, "n_layers": layer_count}
    return {
        "bidirectional": objective != "forward",
        "char_cnn": characters | {"max_characters_per_token": WORD_LENGTH, "n_characters": 262},
        "lstm": lstm | {"cell_clip": 3, "proj_clip": 3, "use_skip_connections": True},
    }


class OutputLayers(nn.Module):
    """Class i is `vocabulary[i]`, in order of falling frequency. The unknown word is among them, with no spelling."""

    def __init__(self, objective: str, dim: int, vocabulary: np.ndarray) -> None:
        super().__init__()
        self.objective, self.vocabulary, self._order = objective, vocabulary, vocabulary.argsort()
        self._sorted_vocabulary = vocabulary[self._order]
        layers = (nn.Linear(2 * dim, 2 * dim), nn.ReLU(), nn.Linear(2 * dim, dim)) if objective == "context" else ()
        self.context = nn.Sequential(*layers)
        cutoffs = [cutoff for cutoff in _CUTOFFS if cutoff < len(vocabulary)] or [len(vocabulary) - 1]
        shrinkage = min(_CLUSTER_SHRINKAGE, dim ** (1 / (len(cutoffs) + 1)))
        self.softmax = nn.AdaptiveLogSoftmaxWithLoss(dim, len(vocabulary), cutoffs, shrinkage, head_bias=True)

    @torch.no_grad()
    def initialize_bias(self, counts: np.ndarray) -> Self:
        """Start at the frequencies of the words and clusters, which the LSTMs would otherwise have to learn first."""
        starts = [*range(self.softmax.shortlist_size), *self.softmax.cutoffs[:-1]]
        totals = np.add.reduceat(counts + 1, starts)
        self.softmax.head.bias.copy_(torch.from_numpy(np.log(totals / totals.mean())))
        return self

    def find_classes(self, spellings: np.ndarray) -> np.ndarray:
        positions = self._sorted_vocabulary.searchsorted(spellings).clip(max=len(self._order) - 1)
        classes = self._order[positions]
        return np.where(self.vocabulary[classes] == spellings, classes, self._order[0])  # b"" sorts first


class LanguageNetwork(nn.Module):
    def __init__(self, options: dict[str, Any], encoder: BiLM, output: OutputLayers) -> None:
        super().__init__()
        self.options, self.encoder, self.output = options, encoder, output

    @property
    def device(self) -> torch.device:
        return self.output.softmax.head.weight.device

    def count_targets(self, windows: Ragged) -> np.ndarray:
        objective = self.output.objective
        return (windows.lengths - count_context_tokens(objective)) * (2 if objective == "bidirectional" else 1)

    def compute_losses(self, windows: Ragged, dropout: float = 0.0) -> tuple[Tensor, np.ndarray]:
        """The negative log-likelihood of each target, and its window."""
        device, dim, objective = self.device, self.encoder.dim, self.output.objective
        overlap, window_indices = count_context_tokens(objective), np.arange(len(windows))
        counts = windows.lengths - overlap
        inputs = windows.slice_rows(window_indices, 0, counts) if objective == "forward" else windows
        features = self.encoder.compute_states(inputs, self.options["lstm"]["n_layers"], dropout)[-1]
        firsts = expand_ranges(windows.offsets[:-1], counts)  # of each pair or triple of consecutive tokens
        targets = [firsts + 1]
        if objective != "forward":
            sides = [features[to_device(firsts, device), :dim], features[to_device(firsts + overlap, device), dim:]]
            if objective == "context":
                features = self.output.context(torch.cat(sides, 1))
            else:
                features, targets = torch.cat(sides), [firsts + 1, firsts]
        features = nn.functional.dropout(features, dropout, training=bool(dropout))
        classes = self.output.find_classes(windows.values)[np.concatenate(targets)]
        losses = -self.output.softmax(features, to_device(classes, device)).output
        return losses, np.tile(window_indices.repeat(counts), len(targets))

    def export(self, name: str) -> Checkpoint:
        arrays = {key: tensor.cpu().numpy() for key, tensor in self.output.state_dict().items()}
        arrays |= {"objective": np.array(self.output.objective, "S"), "vocabulary": self.output.vocabulary}
        weights = self.encoder.serialize_weights({f"{_OUTPUT_GROUP}/{key}": array for key, array in arrays.items()})
        files = {"options.json": json.dumps(self.options, indent=2).encode(), "weights.hdf5": weights}
        return Checkpoint.from_contents(name, files)


def count_context_tokens(objective: str) -> int:
    """The tokens of a window that no direction predicts, and so the overlap of consecutive windows."""
    return 2 if objective == "context" else 1


def load_parts(checkpoint: Checkpoint) -> tuple[dict[str, Any], BiLM, OutputLayers | None]:
    """The arguments of LanguageNetwork. A released or fine-tuned ELMo has no output layers."""
    if not checkpoint.is_elmo:
        raise ValueError(f"model={checkpoint.name!r} is not an ELMo model. For a transformer, use DomainAdapter.")
    encoder, output = load_elmo(checkpoint)[0], None
    with (
        checkpoint.open_directory() as directory,
        import_h5py().File(directory / checkpoint.files[1], locking=False) as file,
    ):
        if group := file.get(_OUTPUT_GROUP):
            with torch.device("meta"):
                output = OutputLayers(group["objective"][()].decode(), encoder.dim, group["vocabulary"][...])
            output.load_state_dict({key: torch.from_numpy(group[key][...]) for key in output.state_dict()}, assign=True)
    return read_json(checkpoint, checkpoint.files[0]), encoder, output
