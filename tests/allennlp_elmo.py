"""ELMo assembled from allennlp-light's modules: the tests' oracle, and the benchmark's baseline."""

import json
from itertools import product
from pathlib import Path

import h5py
import torch
from allennlp_light.modules.highway import Highway
from allennlp_light.modules.lstm_cell_with_projection import LstmCellWithProjection


class AllenElmo:
    @torch.no_grad()
    def __init__(self, directory):
        options = json.loads((Path(directory) / "options.json").read_text())
        self.cnn, lstm = options["char_cnn"], options["lstm"]
        dim = lstm["projection_dim"]
        self.skips = lstm["use_skip_connections"]

        with h5py.File(Path(directory) / "weights.hdf5") as file:
            read_weight = lambda name: torch.from_numpy(file[name][...])  # noqa: E731
            self.characters = read_weight("char_embed")
            self.projection = read_weight("CNN_proj/W_proj"), read_weight("CNN_proj/b_proj")
            self.filters = [
                (read_weight(f"CNN/W_cnn_{i}")[0].permute(2, 1, 0).contiguous(), read_weight(f"CNN/b_cnn_{i}"))
                for i in range(len(self.cnn["filters"]))
            ]
            self.highway = Highway(len(self.projection[0]), self.cnn["n_highway"])
            for i, layer in enumerate(self.highway._layers):  # its gate scales the input, so the sign is negated
                group = f"CNN_high_{i}"
                layer.weight.copy_(
                    torch.cat([read_weight(f"{group}/W_transform").T, -read_weight(f"{group}/W_carry").T])
                )
                layer.bias.copy_(torch.cat([read_weight(f"{group}/b_transform"), -read_weight(f"{group}/b_carry")]))
            self.cells = {}
            for direction, depth in product(range(2), range(2)):
                cell = LstmCellWithProjection(
                    dim, dim, lstm["dim"], not direction, 0, lstm["cell_clip"], lstm["proj_clip"]
                )
                group = f"RNN_{direction}/RNN/MultiRNNCell/Cell{depth}/LSTMCell"
                i, j, f, o = read_weight(f"{group}/W_0").T.chunk(4)  # its gates are ordered i, f, j, o
                weight = torch.cat([i, f, j, o])
                cell.input_linearity.weight.copy_(weight[:, :dim])
                cell.state_linearity.weight.copy_(weight[:, dim:])
                i, j, f, o = read_weight(f"{group}/B").chunk(4)
                cell.state_linearity.bias.copy_(torch.cat([i, f + 1, j, o]))
                cell.state_projection.weight.copy_(read_weight(f"{group}/W_P_0").T)
                self.cells[direction, depth] = cell

    @torch.no_grad()
    def __call__(self, sentences):
        """An array of (words, 3, dim) for each sentence of one padded batch."""
        max_characters, max_word_count = self.cnn["max_characters_per_token"], max(map(len, sentences)) + 2
        byte_ids = [
            [[256], *(list(word.encode())[: max_characters - 2] for word in words), [257]] for words in sentences
        ]
        padded = [words + [[]] * (max_word_count - len(words)) for words in byte_ids]
        ids = torch.tensor(
            [[258, *word, 259] + [260] * (max_characters - 2 - len(word)) for words in padded for word in words]
        )
        x = self.characters[ids].transpose(1, 2)
        x = torch.cat([torch.conv1d(x, weight, bias).max(2).values for weight, bias in self.filters], dim=1)
        x = self.highway(getattr(torch, self.cnn["activation"])(x)) @ self.projection[0] + self.projection[1]
        x = x.view(len(sentences), max_word_count, -1)
        order = sorted(range(len(byte_ids)), key=lambda i: -len(byte_ids[i]))
        x, lengths = x[order], [len(byte_ids[i]) for i in order]
        directions = []
        for direction in range(2):
            first = self.cells[direction, 0](x, lengths)[0]
            second = self.cells[direction, 1](first, lengths)[0]
            directions.append(torch.stack([x, first, first + second if self.skips else second], dim=2))
        layers = torch.cat(directions, dim=3)
        return [layers[order.index(i), 1 : len(words) + 1].numpy() for i, words in enumerate(sentences)]
