"""ELMo's bidirectional language model (Peters et al. 2018). Every sentence starts from a zero state."""

import io
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from skctx._utils.batching import split_batches
from skctx._utils.devices import to_device
from skctx._utils.ragged import Ragged
from skctx.models.elmo.files import import_h5py
from skctx.models.elmo.tokenizer import PADDING_ID, to_character_ids

_BLOCK_WORDS = 128  # per convolution
_GATE_BYTES = 24 * 2**20  # of input projections computed at once
_TUNED_GROUP = "skctx"  # the HDF5 group of a model that was fine-tuned in format 1, keyed as in state_dict
_FORGET_BIAS = 1.0  # the files omit it, because TensorFlow adds it to the forget gate at run time
_INITIAL_GATE_BIAS = -2.0


def count_directions(options: dict[str, Any]) -> int:
    return 2 if options.get("bidirectional", True) else 1


class CharacterCNN(nn.Module):
    """(words, characters) -> (words, projection_dim), with no context."""

    def __init__(self, options: dict[str, Any], projection_dim: int) -> None:
        super().__init__()
        width = sum(channels for _, channels in options["filters"])
        self.embedding = nn.Embedding(261, options["embedding"]["dim"])
        self.filters = nn.ModuleList(nn.Conv1d(self.embedding.embedding_dim, n, size) for size, n in options["filters"])
        self._max_filter_size = max(size for size, _ in options["filters"])
        self.activation = {"relu": nn.ReLU, "tanh": nn.Tanh}[options["activation"]]()
        self.highways = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(options["n_highway"]))
        self.projection = nn.Linear(width, projection_dim)

    def forward(self, characters: np.ndarray) -> Tensor:
        # Every position within the padding has the same output, so the maximum needs only one. Sorting the words by
        # length lets each block drop the other positions.
        lengths, device = (characters != PADDING_ID).sum(1), self.embedding.weight.device
        order, blocks = lengths.argsort(kind="stable"), []
        for indices in np.split(order, range(_BLOCK_WORDS, len(order), _BLOCK_WORDS)):
            blocks.append(self._convolve(to_device(characters[indices], device), lengths[indices[-1]]))
        x = self.activation(torch.cat(blocks)[to_device(order.argsort(), device)])
        for highway in self.highways:
            transformed, gate = highway(x).chunk(2, dim=1)
            x = torch.lerp(x, transformed.relu().to(x.dtype), gate.sigmoid().to(x.dtype))
        return self.projection(x)

    def _convolve(self, characters: Tensor, max_length: int) -> Tensor:
        """Each filter's maximum over the positions. On a CPU, a product of n-grams is a quarter faster than Conv1d."""
        x, maxima = self.embedding(characters[:, : max_length + self._max_filter_size]), []
        for convolution in self.filters:
            weight, bias = map(convolution.get_parameter, ("weight", "bias"))
            size = weight.shape[2]
            ngrams = x[:, : max_length + size].unfold(1, size, 1).flatten(2)  # (words, positions, embedding * size)
            maxima.append(nn.functional.linear(ngrams, weight.flatten(1)).amax(1) + bias)
        return torch.cat(maxima, dim=1)


class _StepLinear:
    """Call t returns addends[t] + linear(x), where `addends` is split into steps of `sizes`. `linear` has no bias.

    The gradient of its weight is one matrix product over all steps. Autograd would compute and add one for each step.
    """

    def __init__(self, linear: nn.Module, addends: Tensor, sizes: list[int]) -> None:
        self._linear, self._inputs, self._weight = linear, list[Tensor](), None
        # A frozen model's layers are replaced by oneDNN's or int8 ones, whose weights have other layouts.
        if torch.is_grad_enabled() and isinstance(linear, nn.Linear) and linear.weight.requires_grad:
            addends = _WeightGradient.apply(addends, linear.weight, self._inputs)
            self._weight = linear.weight.detach().to(addends.dtype).T
        self._addends = iter(addends.split(sizes))

    def __call__(self, x: Tensor) -> Tensor:
        if self._weight is None:
            return next(self._addends) + self._linear(x)
        self._inputs.append(x.detach())
        return torch.addmm(next(self._addends), x, self._weight)


class _WeightGradient(torch.autograd.Function):
    """The identity on `addends`, whose gradient is also that of the products. `inputs` is filled before `backward`."""

    @staticmethod
    def forward(ctx: Any, addends: Tensor, weight: Tensor, inputs: list[Tensor]) -> Tensor:
        ctx.inputs = inputs
        return addends.view_as(addends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient.T @ torch.cat(ctx.inputs).to(gradient.dtype), None


class ProjectedLSTM(nn.Module):
    """One direction of one layer.

    i, j, f, o = W x + U h + b;  c = clip(sigmoid(f) c + sigmoid(i) tanh(j));  h = clip(P (sigmoid(o) tanh(c)))
    """

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        self.cell_dim, dim = options["dim"], options["projection_dim"]
        self.cell_clip, self.projection_clip = options.get("cell_clip"), options.get("proj_clip")
        self.input = nn.Linear(dim, 4 * self.cell_dim)
        self.recurrent = nn.Linear(dim, 4 * self.cell_dim, bias=False)
        self.projection = nn.Linear(self.cell_dim, dim, bias=False)

    def forward(self, x: Tensor, active: list[int]) -> Tensor:
        """x is (tokens, dim) in time order: step t holds the `active[t]` sentences longer than t."""
        blocks = [active[block] for block in split_batches(active, _GATE_BYTES // (16 * self.cell_dim))]
        outputs: list[Tensor] = []
        state, cell = x.new_zeros(active[0], x.shape[1]), x.new_zeros(active[0], self.cell_dim)
        for sizes, block in zip(blocks, x.split([sum(sizes) for sizes in blocks]), strict=True):
            input_gates = self.input(block)
            compute_gates = _StepLinear(self.recurrent, input_gates, sizes)
            project = _StepLinear(self.projection, input_gates.new_zeros(block.shape), sizes)
            for size in sizes:
                if size < len(state):
                    state, cell = state[:size], cell[:size]
                i, j, f, o = compute_gates(state).chunk(4, dim=1)
                cell = _clip((i.sigmoid() * j.tanh()).addcmul_(f.sigmoid(), cell), self.cell_clip)
                state = _clip(project(o.sigmoid() * cell.tanh()), self.projection_clip)
                outputs.append(state)
        return torch.cat(outputs)


def _clip(x: Tensor, limit: float | None) -> Tensor:
    return x.clamp(-limit, limit) if limit else x


class BiLM(nn.Module):
    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        lstm = options["lstm"]
        self.dim = lstm["projection_dim"]  # of each direction
        self.skip_connections = lstm.get("use_skip_connections", False)
        self.words = CharacterCNN(options["char_cnn"], lstm["projection_dim"])
        self.directions = nn.ModuleList(
            nn.ModuleList(ProjectedLSTM(lstm) for _ in range(lstm["n_layers"]))
            for _ in range(count_directions(options))
        )

    @torch.no_grad()
    def initialize_weights(self) -> Self:
        """For training from scratch: the highways start close to the identity, and the cells retain their state."""
        for highway in self.words.highways.children():
            highway.get_parameter("bias").chunk(2)[1].fill_(_INITIAL_GATE_BIAS)
        for lstm in (module for module in self.modules() if isinstance(module, ProjectedLSTM)):
            lstm.input.bias.zero_().view(4, -1)[2] = _FORGET_BIAS
        return self

    def compute_states(self, sentences: Ragged, depth: int, dropout: float = 0.0) -> list[Tensor]:
        """Layers 0 to `depth`, each (tokens, directions * projection_dim). `dropout` applies to each LSTM's input."""
        spellings, word_ids = np.unique(sentences.values, return_inverse=True)
        device = self.words.projection.weight.device
        words = self.words(to_character_ids(spellings))[to_device(word_ids, device)]
        active, orders = _compute_time_order(sentences.lengths)
        halves = []
        for order, stack in zip(orders, self.directions.children(), strict=False):
            to_time = to_device(order, device)
            x, to_text, states = words[to_time], to_time.argsort(), [words]
            for layer, lstm in enumerate(list(stack.children())[:depth]):
                output = lstm(nn.functional.dropout(x, dropout, training=True) if dropout else x, active)
                x = output + x if layer and self.skip_connections else output
                states.append(x[to_text])
            halves.append(states)
        return [torch.cat(pair, dim=1) for pair in zip(*halves, strict=True)]

    @torch.no_grad()
    def read_weights(self, file: Any) -> None:
        """Copy from an open HDF5 file in the released layout, whose matrices are (inputs, outputs)."""

        def read(name: str) -> Tensor:
            return torch.from_numpy(np.asarray(file[name], dtype=np.float32))

        if _TUNED_GROUP in file:
            self.load_state_dict({name: read(f"{_TUNED_GROUP}/{name}") for name in file[_TUNED_GROUP]}, assign=True)
            return
        state = {
            "words.embedding.weight": read("char_embed"),
            "words.projection.weight": read("CNN_proj/W_proj").T,
            "words.projection.bias": read("CNN_proj/b_proj"),
        }
        for i in range(len(self.words.filters)):
            state[f"words.filters.{i}.weight"] = read(f"CNN/W_cnn_{i}")[0].permute(2, 1, 0)
            state[f"words.filters.{i}.bias"] = read(f"CNN/b_cnn_{i}")
        for i in range(len(self.words.highways)):
            # The gate is named "carry", but it multiplies the transformed branch.
            weight, bias = ([read(f"CNN_high_{i}/{k}_{part}") for part in ("transform", "carry")] for k in "Wb")
            state[f"words.highways.{i}.weight"] = torch.cat(weight, dim=1).T
            state[f"words.highways.{i}.bias"] = torch.cat(bias)
        for group, module in self._iter_cell_names():
            state[f"{module}.input.weight"], state[f"{module}.recurrent.weight"] = read(f"{group}/W_0").T.chunk(2, 1)
            state[f"{module}.input.bias"] = read(f"{group}/B")
            state[f"{module}.input.bias"].view(4, -1)[2] += _FORGET_BIAS
            state[f"{module}.projection.weight"] = read(f"{group}/W_P_0").T
        self.load_state_dict({name: tensor.contiguous() for name, tensor in state.items()}, assign=True)

    def serialize_weights(self, other_arrays: Mapping[str, np.ndarray] | None = None) -> bytes:
        """An HDF5 file that `read_weights` reads. It also holds `other_arrays`, by their paths."""
        state = {name: tensor.cpu() for name, tensor in self.state_dict().items()}
        tensors = {
            "char_embed": state["words.embedding.weight"],
            "CNN_proj/W_proj": state["words.projection.weight"].T,
            "CNN_proj/b_proj": state["words.projection.bias"],
        }
        for i in range(len(self.words.filters)):
            tensors[f"CNN/W_cnn_{i}"] = state[f"words.filters.{i}.weight"].permute(2, 1, 0)[None]
            tensors[f"CNN/b_cnn_{i}"] = state[f"words.filters.{i}.bias"]
        for i in range(len(self.words.highways)):
            for half, part in enumerate(("transform", "carry")):
                tensors[f"CNN_high_{i}/W_{part}"] = state[f"words.highways.{i}.weight"].chunk(2)[half].T
                tensors[f"CNN_high_{i}/b_{part}"] = state[f"words.highways.{i}.bias"].chunk(2)[half]
        for group, module in self._iter_cell_names():
            weights = state[f"{module}.input.weight"], state[f"{module}.recurrent.weight"]
            tensors[f"{group}/W_0"], tensors[f"{group}/B"] = (
                torch.cat(weights, 1).T,
                state[f"{module}.input.bias"].clone(),
            )
            tensors[f"{group}/B"].view(4, -1)[2] -= _FORGET_BIAS
            tensors[f"{group}/W_P_0"] = state[f"{module}.projection.weight"].T
        buffer = io.BytesIO()
        with import_h5py().File(buffer, "w") as file:
            file.update({name: tensor.numpy() for name, tensor in tensors.items()} | dict(other_arrays or {}))
        return buffer.getvalue()

    def _iter_cell_names(self) -> Iterator[tuple[str, str]]:
        """Each LSTM's group in the file, and its name in this module."""
        for direction, stack in enumerate(self.directions):
            for layer, _ in enumerate(stack.children()):
                yield f"RNN_{direction}/RNN/MultiRNNCell/Cell{layer}/LSTMCell", f"directions.{direction}.{layer}"


def _compute_time_order(lengths: np.ndarray) -> tuple[list[int], tuple[np.ndarray, np.ndarray]]:
    """The sentence count per step, and each direction's token indices in time order."""
    longest_first = np.argsort(-lengths, kind="stable")
    step, rank = np.nonzero(np.arange(lengths.max())[:, None] < lengths[longest_first])
    sentence = longest_first[rank]
    ends = lengths.cumsum()[sentence]
    return np.bincount(step).tolist(), (ends - lengths[sentence] + step, ends - 1 - step)
