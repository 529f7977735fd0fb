"""Baselines in plain transformers and torch, with padded batches of 32."""

from itertools import islice

import numpy as np
import torch
import transformers as tf
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence


def split_batches(rows, size=32):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


class WordEncoder:
    """Each word's first subword. Batches of 32 with a tensor per word match flair."""

    def __init__(self, model, device):
        self.tokenizer = tf.AutoTokenizer.from_pretrained(model)
        self.model = tf.AutoModel.from_pretrained(model).to(device)

    @torch.inference_mode()
    def __call__(self, sentences, size):
        result = []
        for batch in split_batches(sentences, size):
            inputs = self.tokenizer(batch, is_split_into_words=True, padding=True, return_tensors="pt")
            states = self.model(**inputs.to(self.model.device)).last_hidden_state
            for i, words in enumerate(batch):
                vectors = [states[i, inputs.word_to_tokens(i, word).start] for word in range(len(words))]
                result.append(torch.stack(vectors).cpu().numpy())
        return result


class BiLSTM(nn.Module):
    """With no CRF and no attention, so it does less than skctx's heads."""

    def __init__(self, dim, hidden_size, per_word):
        super().__init__()
        self.lstm = nn.LSTM(dim, hidden_size, bidirectional=True)
        self.output, self.dropout, self.per_word = nn.Linear(2 * hidden_size, 2), nn.Dropout(), per_word

    def forward(self, arrays):
        device = self.output.weight.device
        packed = pack_sequence([torch.from_numpy(array) for array in arrays], enforce_sorted=False).to(device)
        states, lengths = pad_packed_sequence(self.lstm(packed._replace(data=self.dropout(packed.data)))[0], True)
        mask = (torch.arange(states.shape[1]) < lengths[:, None]).to(device)
        return self.output(self.dropout(states[mask] if self.per_word else states.amax(1)))

    def fit(self, X, y):
        optimizer = torch.optim.AdamW(self.train().parameters())
        for arrays, labels in zip(split_batches(X), split_batches(y), strict=True):
            logits = self(arrays)
            nn.functional.cross_entropy(logits, torch.tensor(np.hstack(labels)).to(logits.device)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return self.eval()

    @torch.inference_mode()
    def predict(self, X):
        return [self(arrays).argmax(1).tolist() for arrays in split_batches(X)]


def predict_tags(estimator, X):
    """A list of tags per sentence, from one call on all words."""
    tags = iter(estimator.predict(np.vstack(X)).tolist())
    return [list(islice(tags, len(words))) for words in X]


class Mix(nn.Module):
    """ELMo's scalar mix and a linear model, with LayerMixer's scaling, penalties, clipping and rate schedule."""

    def __init__(self, n_layers, dim):
        super().__init__()
        self.w, self.gamma = nn.Parameter(torch.zeros(n_layers)), nn.Parameter(torch.ones(()))
        self.output = nn.Linear(dim, 2)

    def forward(self, stack):
        factors = self.gamma * self.w.softmax(0) / self.scales
        mixed = (factors[:, None] * torch.as_tensor(stack).to(self.w)).sum(1)
        return self.output((mixed - factors @ self.means) / self.spread)

    def fit(self, X, y, epochs):
        self.means, std = (torch.from_numpy(array).to(self.w) for array in (X.mean(0), X.std(0)))
        self.scales = std.median(1).values
        self.spread = (std / self.scales[:, None]).square().mean(0).sqrt()
        optimizer, y = torch.optim.AdamW(self.parameters(), fused=True), torch.tensor(y, device=self.w.device)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, epochs * len(split_batches(X, 64)))
        for _ in range(epochs):
            for batch in split_batches(np.random.default_rng().permutation(len(X)), 64):
                l2_penalty = X.shape[2] / len(X) * (self.gamma * self.output.weight).square().sum()
                penalty = l2_penalty + 0.001 * self.w.square().sum()
                (nn.functional.cross_entropy(self(X[batch]), y[batch]) + penalty).backward()
                nn.utils.clip_grad_norm_(self.parameters(), 5.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        return self

    @torch.inference_mode()
    def predict(self, X):
        return self(X).argmax(1).cpu().numpy()


class FineTuner:
    """An Auto class of transformers. collate(tokenizer, rows, targets) gives its arguments."""

    def __init__(self, model, task, collate, device, **config):
        self.tokenizer, self.collate = tf.AutoTokenizer.from_pretrained(model), collate
        self.model = getattr(tf, f"AutoModelFor{task}").from_pretrained(model, **config).to(device)

    def iter_outputs(self, X, y):
        for rows, targets in zip(split_batches(X), split_batches(y), strict=True):
            inputs = self.collate(self.tokenizer, rows, targets)
            yield self.model(**{name: torch.as_tensor(value).to(self.model.device) for name, value in inputs.items()})

    def fit(self, X, y, has_schedule=False):
        optimizer, step_count = (
            torch.optim.AdamW(self.model.train().parameters(), 5e-5, fused=True),
            len(split_batches(X)),
        )
        schedule = ("linear", optimizer, step_count // 10, step_count) if has_schedule else ("constant", optimizer)
        scheduler = tf.get_scheduler(*schedule)
        for output in self.iter_outputs(X, y):
            output.loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        self.model.eval()
        return self

    @torch.inference_mode()
    def predict(self, X, y):
        return [output.loss.item() for output in self.iter_outputs(X, y)]

    @torch.inference_mode()
    def predict_classes(self, X, y):
        return [index for output in self.iter_outputs(X, y) for index in output.logits.argmax(1).tolist()]


class Reader(FineTuner):
    """Each pair in windows of 384 tokens, and the best span of up to 30 in any."""

    def __init__(self, model, device):
        super().__init__(model, "QuestionAnswering", collate_spans, device)

    @torch.inference_mode()
    def predict(self, X):
        best = [(-np.inf, "")] * len(X)
        for rows in split_batches(range(len(X))):
            inputs = _tokenize_windows(self.tokenizer, [X[row] for row in rows])
            output = self.model(*(inputs[name].to(self.model.device) for name in ("input_ids", "attention_mask")))
            for i, row in enumerate(rows[index] for index in inputs["overflow_to_sample_mapping"]):
                in_context = torch.tensor([text == 1 for text in inputs.sequence_ids(i)])
                scores = (output.start_logits[i, :, None] + output.end_logits[i]).cpu()
                scores[~(in_context[:, None] & in_context).triu().tril(29)] = -torch.inf
                first, last = inputs["offset_mapping"][i, divmod(scores.argmax().item(), len(in_context)), :]
                best[row] = max(best[row], (scores.max().item(), X[row][1][first[0] : last[1]]))
        return [answer for _, answer in best]


class Generator(FineTuner):
    def __init__(self, model, device):
        super().__init__(model, "Seq2SeqLM", collate_seq2seq, device)

    def predict(self, X, max_new_tokens):
        inputs = (self.tokenizer(rows, padding=True, return_tensors="pt") for rows in split_batches(X))
        outputs = (
            self.model.generate(**batch.to(self.model.device), max_new_tokens=max_new_tokens) for batch in inputs
        )
        return [text for batch in outputs for text in self.tokenizer.batch_decode(batch, skip_special_tokens=True)]


def _tokenize_windows(tokenizer, pairs):
    options = {"truncation": "only_second", "max_length": 384, "stride": 128, "padding": True, "return_tensors": "pt"}
    return tokenizer([list(p) for p in pairs], return_overflowing_tokens=True, return_offsets_mapping=True, **options)


def collate_spans(tokenizer, rows, targets):
    inputs = _tokenize_windows(tokenizer, rows)
    answers = [targets[row][0] for row in inputs["overflow_to_sample_mapping"]]
    starts = [inputs.char_to_token(i, start, 1) or 0 for i, (_, start) in enumerate(answers)]
    ends = [inputs.char_to_token(i, start + len(text) - 1, 1) or 0 for i, (text, start) in enumerate(answers)]
    return {n: inputs[n] for n in ("input_ids", "attention_mask")} | {"start_positions": starts, "end_positions": ends}


def collate_seq2seq(tokenizer, rows, targets):
    examples = [tokenizer(row, text_target=target) for row, target in zip(rows, targets, strict=True)]
    return tf.DataCollatorForSeq2Seq(tokenizer)(examples)


def collate_texts(tokenizer, rows, targets):
    return {**tokenizer(rows, padding=True), "labels": targets}


def collate_tags(tokenizer, rows, targets):
    inputs = tokenizer(rows, is_split_into_words=True, padding=True)
    labels = [[-100 if word is None else row[word] for word in inputs.word_ids(i)] for i, row in enumerate(targets)]
    return {**inputs, "labels": labels}


def collate_choices(tokenizer, rows, targets):
    inputs = tokenizer([[row[0], choice] for row in rows for choice in row[1:]], padding=True, return_tensors="pt")
    return {name: tensor.unflatten(0, (len(rows), -1)) for name, tensor in inputs.items()} | {"labels": targets}


def collate_masked(tokenizer, rows, targets):
    return tf.DataCollatorForLanguageModeling(tokenizer)([tokenizer(row) for row in rows])
