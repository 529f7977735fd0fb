"""The baseline of language_model: LSTMLanguageModel's forward network from allennlp-light's modules."""

from collections import Counter
from itertools import batched

import torch
from allennlp_light.modules.lstm_cell_with_projection import LstmCellWithProjection
from allennlp_light.modules.seq2vec_encoders import CnnHighwayEncoder
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from skctx.pretrain.lstm_network import WORD_LENGTH, OutputLayers, build_options

START, END = "<S>", "</S>"


class LanguageModel(nn.Module):
    def __init__(self, settings, vocabulary):
        super().__init__()
        dim, cell_size = settings.projection_size, settings.hidden_size
        cnn = build_options("forward", cell_size, dim, settings.n_layers)["char_cnn"]
        self.characters = nn.Embedding(261, cnn["embedding"]["dim"])
        self.words = CnnHighwayEncoder(cnn["embedding"]["dim"], cnn["filters"], cnn["n_highway"], dim)
        cells = (LstmCellWithProjection(dim, dim, cell_size, True, 0, 3, 3) for _ in range(settings.n_layers))
        self.cells, self.dropout = nn.ModuleList(cells), nn.Dropout(settings.dropout)
        self.softmax = OutputLayers("forward", dim, vocabulary).softmax  # torch's adaptive softmax, with equal clusters

    def forward(self, characters, targets, lengths):
        """(sentences, steps, characters) and (sentences, steps), from the longest sentence to the shortest."""
        x = self.words(self.characters(characters.flatten(0, 1)), None).unflatten(0, targets.shape)
        for layer, cell in enumerate(self.cells):
            output = cell(self.dropout(x), lengths)[0]
            x = output + x if layer else output
        return self.softmax(self.dropout(x[targets >= 0]), targets[targets >= 0]).loss


def train_language_model(settings, sentences):
    """One epoch with the parameters of the estimator `settings`. Returns the mean of the batches' losses."""
    counts = Counter(word for words in sentences for word in (START, *words, END))
    classes = {word: i for i, (word, _) in enumerate(counts.most_common())}
    spellings = [[258, *word.encode()[: WORD_LENGTH - 2], 259] for word in classes]
    characters = torch.tensor([ids + [260] * (WORD_LENGTH - len(ids)) for ids in spellings], device=settings.device)
    model = LanguageModel(settings, torch.arange(len(classes)).numpy()).to(settings.device)
    optimizer, losses = torch.optim.AdamW(model.parameters(), settings.learning_rate, fused=True), []
    for batch in batched(sorted(sentences, key=len, reverse=True), settings.batch_size):
        rows = [torch.tensor([classes[word] for word in (START, *words, END)]) for words in batch]
        ids = pad_sequence(rows, batch_first=True, padding_value=-1).to(settings.device)
        loss = model(characters[ids[:, :-1]], ids[:, 1:], [len(row) - 1 for row in rows])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()
