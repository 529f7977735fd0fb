"""LSTMLanguageModel: training ELMo's network on unlabelled texts."""

import math
import os
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.callback import with_callbacks
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from skctx._utils.batching import split_batches
from skctx._utils.devices import resolve_devices
from skctx._utils.memory import keep_freed_memory
from skctx._utils.persistence import PickleMixin
from skctx._utils.ragged import Ragged
from skctx._utils.randomness import PrivateRandomState, use_seed
from skctx._utils.sharing import get_shared_model, in_training_context, lock_devices
from skctx._utils.validation import check_choice, check_number
from skctx.models.checkpoint import Checkpoint, resolve_checkpoint
from skctx.models.elmo.network import BiLM
from skctx.models.elmo.tokenizer import WordTokenizer
from skctx.pretrain import lstm_network
from skctx.pretrain.lstm_network import OBJECTIVES, LanguageNetwork, OutputLayers
from skctx.tasks.targets import read_weights
from skctx.text.inputs import Sentence, TextInputMixin, materialize_input, read_sentences
from skctx.text.windows import split_texts
from skctx.text.word_windows import tokenize_sentences
from skctx.training.callbacks import FitReporter, History
from skctx.training.distributed import join_process_group
from skctx.training.loop import FitContext, TrainingLoop
from skctx.training.parameters import EpochRule
from skctx.training.runs import ResumableMixin
from skctx.training.sampling import Sampler
from skctx.training.settings import ParameterGroup, Settings
from skctx.training.stopping import Validation

_EPOCH_RULE = EpochRule(min_epochs=6, min_steps=300, max_epochs=100)
_MAX_TOKENS = 4096  # per forward pass
_WARMUP = 0.02
_SORT_SPAN = 32  # in batches. An LSTM takes as many steps as the longest window of its batch has tokens.


class Corpus(NamedTuple):
    """Windows of tokens. A text has the two boundary tokens, and its windows overlap so that they predict each once."""

    windows: Ragged
    weights: np.ndarray  # (window_count,)


@dataclass(eq=False, repr=False)
class LSTMLanguageModel(ResumableMixin, TextInputMixin, PickleMixin, BaseEstimator):
    """Train ELMo's network as a language model: a character CNN, then stacked LSTMs with projections.

    X holds n texts, each a list of words or a string. Every text starts from a zero state, so sentences suit it best.
    The result, `encoder_`, serves as `model` in any vectorizer or fine-tuner.

    Parameters
    ----------
    model : str, path or encoder_, optional
        An ELMo model to continue from, which determines the sizes. If this class saved it with the same `objective`,
        its vocabulary and output layers are kept. By default the weights are random.
    objective : {"bidirectional", "forward", "context"}, default="bidirectional"
        ELMo's two directions each predict their next word. ``"forward"`` has one direction, as ULMFiT does.
        ``"context"`` predicts a word from the states on both its sides, as context2vec does.
    hidden_size : int, default=512
        Of an LSTM's cell.
    projection_size : int, default=128
        Of each direction's output.
    n_layers : int, default=2
    min_count : int, default=2
        A rarer word is predicted as the unknown word. It is still read, by its characters.
    dropout : float, default=0.15
        Before and after each LSTM.
    max_length : int, default=128
        Tokens per window. A longer text continues in the next window from a zero state.
    epochs : int or "auto", default="auto"
        ``"auto"`` is 6, or up to 100 where that would make fewer than 300 updates.
    learning_rate : float, default=0.003
    batch_size : int, default=32
        Windows per update.
    weight_decay : float, default=0.1
    early_stopping, validation_fraction, warm_start, checkpoint_directory, random_state, handle_missing, device, verbose
        As for `BertFineTuneClassifier`. It also trains under ``torchrun``.

    Attributes
    ----------
    encoder_ : the trained model
    history_ : DataFrame
        A row per epoch: ``epoch``, ``loss``, ``seconds`` and any ``validation_score``.

    Examples
    --------
    >>> from skctx import LSTMLanguageModel, TokenVectorizer
    >>> texts = ["The mill was built.", "The bridge was built."]
    >>> model = LSTMLanguageModel(hidden_size=32, projection_size=8, epochs=2, random_state=0).fit(texts)
    >>> TokenVectorizer(model.encoder_).transform(["A new mill"])[0].shape
    (3, 16)
    """

    __metadata_request__fit: ClassVar = {"X_val": True}

    model: Any = None
    _: KW_ONLY
    objective: str = "bidirectional"
    hidden_size: int = 512
    projection_size: int = 128
    n_layers: int = 2
    min_count: int = 2
    dropout: float = 0.15
    max_length: int = 128
    learning_rate: float = 0.003
    handle_missing: str = "error"

    @with_callbacks
    @in_training_context
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, X_val: Any = None) -> Self:
        """Train on the texts of X. `y` is ignored.

        Parameters
        ----------
        sample_weight : array of shape (n,), optional
        X_val : optional
            Texts for early stopping, in place of a held-out `validation_fraction` of X.
        """
        device = resolve_devices(self.device)[0]
        with join_process_group(device) as process_group:
            self._check_parameters()
            X, X_val = materialize_input(X), materialize_input(X_val)  # callbacks read them again
            rows, rows_val = self._read_input(X), None if X_val is None else self._read_input(X_val)
            weights = read_weights(sample_weight, len(rows))
            if not len(indices := np.flatnonzero((weights > 0) & np.array(list(map(bool, rows)), bool))):
                raise ValueError("X has 0 sample(s) with any words or weight. At least 1 is required.")
            is_warm = self.warm_start and hasattr(self, "encoder_")
            checkpoint = self.encoder_ if is_warm else None if self.model is None else resolve_checkpoint(self.model)
            fit_inputs = checkpoint and checkpoint.digest, rows, weights, rows_val
            seed, checkpoint_file = self._prepare_run(fit_inputs, process_group)
            weights_val = np.ones(len(rows_val or ()))
            if rows_val is None:
                indices, held_out = self._split_validation(indices, np.zeros(len(rows)), seed)
                rows_val, weights_val = [rows[i] for i in held_out], weights[held_out]
            rows, weights = [rows[i] for i in indices], weights[indices]
            with PrivateRandomState(seed):
                network, texts = self._create_network(checkpoint, rows)
            network.to(device, torch.float32)
            training, validation = self._build_corpus(network, texts, weights), None
            del texts  # the windows are a copy
            if any(rows_val):
                validation = self._build_corpus(network, _tokenize_rows(network.options, rows_val), weights_val)
            previous_history = getattr(self, "history_", None) if is_warm else None

            def store_fit(estimator: Self, history: History) -> None:
                estimator.encoder_ = network.export(f"{self.objective} LSTM")
                estimator._store_history(history, previous_history)

            options = {"seed": seed, "max_tokens": _MAX_TOKENS, "warmup": _WARMUP, "sort_span": _SORT_SPAN}
            settings = self._create_loop_settings(network.count_targets(training.windows), _EPOCH_RULE, **options)
            reporter = FitReporter(self, X, y, sample_weight=sample_weight, X_val=X_val)
            reporter.begin_fit(settings.epochs, store_fit)
            context = FitContext(reporter, process_group, checkpoint_file)
            store_fit(self, self._train(network, training, validation, settings, context))
        reporter.end_fit()
        return self

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood of the words and of each text's end, over the directions.

        All words outside the vocabulary count as one unknown word, so scores compare only under one vocabulary.
        ``objective="context"`` predicts no end, and gives a pseudo-likelihood.
        """
        check_is_fitted(self)
        self._check_parameters()
        if not any(rows := self._read_input(X)):
            raise ValueError("X has no words to predict. Pass more text.")
        device = resolve_devices(self.device)[0]
        with lock_devices([device]):
            network = get_shared_model(
                device, (self.encoder_, "language"), lambda: _load_network(self.encoder_).to(device)
            )
            corpus = self._build_corpus(network, _tokenize_rows(network.options, rows), np.ones(len(rows)))
            return _compute_log_likelihood(network, corpus)

    def perplexity(self, X: Any) -> float:
        """``exp(-score)``"""
        return math.exp(-self.score(X))

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write ELMo's ``options.json`` and ``weights.hdf5`` to `folder`. The second holds the vocabulary too."""
        check_is_fitted(self)
        self.encoder_.save(folder)

    @classmethod
    def from_pretrained(cls, model: Any) -> Self:
        """A fitted estimator from a directory that `save_pretrained` wrote."""
        network = _load_network(checkpoint := resolve_checkpoint(model))
        self = cls(model, objective=network.output.objective)
        self.encoder_ = network.export(checkpoint.name)
        return self

    def _read_rows(self, X: Any) -> list[Any]:
        return read_sentences(X, "spaced")  # as ELMo's tokenizer splits a string

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_choice("objective", self.objective, OBJECTIVES)
        for name in ("hidden_size", "projection_size", "n_layers", "min_count"):
            check_number(name, getattr(self, name), 1, integer=True)
        check_number("max_length", self.max_length, 3, _MAX_TOKENS, integer=True)
        check_number("dropout", self.dropout, 0, 0.99)

    def _create_network(self, checkpoint: Checkpoint | None, rows: list[Sentence]) -> tuple[LanguageNetwork, Ragged]:
        """The network, and the tokens of `rows`, which determine any new vocabulary."""
        keep_freed_memory()
        if checkpoint is None:
            sizes = map(int, (self.hidden_size, self.projection_size, self.n_layers))
            options, output = lstm_network.build_options(self.objective, *sizes), None
            encoder = BiLM(options).initialize_weights()
        else:
            options, encoder, output = lstm_network.load_parts(checkpoint)
            if len(encoder.directions) != (1 if self.objective == "forward" else 2):
                raise ValueError(
                    f"model={checkpoint.name!r} has {len(encoder.directions)} direction(s), which does not suit "
                    f'objective={self.objective!r}. "forward" needs one, and the others two.'
                )
        texts = _tokenize_rows(options, rows)
        if output is None or output.objective != self.objective:
            vocabulary, counts = _build_vocabulary(texts.values, self.min_count)
            output = OutputLayers(self.objective, encoder.dim, vocabulary).initialize_bias(counts)
        return LanguageNetwork(options, encoder, output), texts

    def _build_corpus(self, network: LanguageNetwork, texts: Ragged, weights: np.ndarray) -> Corpus:
        """Texts without words have no window."""
        overlap = lstm_network.count_context_tokens(network.output.objective)
        indices = np.flatnonzero(texts.lengths > 2)
        target_counts = texts.lengths[None, indices] - overlap
        parts, starts, stops = split_texts(target_counts, np.full_like(target_counts, self.max_length - overlap))
        return Corpus(texts.slice_rows(indices[parts], starts[0], stops[0] + overlap), weights[indices[parts]])

    def _train(
        self,
        network: LanguageNetwork,
        training: Corpus,
        validation: Corpus | None,
        settings: Settings,
        context: FitContext,
    ) -> History:
        # Dividing by each batch's own target count would give the batches of short windows more weight per target.
        mean_count = float(np.average(network.count_targets(training.windows), weights=training.weights))

        def compute_loss(indices: np.ndarray, step: int) -> tuple[Tensor, float]:
            seed = np.random.default_rng([settings.seed, step, indices[0]]).integers(2**63)
            with use_seed(int(seed), network.device):
                losses, _ = network.compute_losses(training.windows[indices], self.dropout)
            return losses.sum(), mean_count * len(indices)

        validate = (lambda: Validation(_compute_log_likelihood(network, validation))) if validation else None
        sampler, groups = Sampler(training.windows.lengths, training.weights), [ParameterGroup([*network.parameters()])]
        return TrainingLoop(network, compute_loss, sampler, settings, groups, validate, context).run()


def _tokenize_rows(options: dict[str, Any], rows: list[Sentence]) -> Ragged:
    tokenizer = WordTokenizer(options["char_cnn"]["max_characters_per_token"])
    return tokenizer.single.fill([tokenize_sentences(tokenizer, rows).tokens], np.arange(len(rows))).tokens


def _build_vocabulary(tokens: np.ndarray, min_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Spellings and their falling counts. An empty one stands for the rarer words, but never for a boundary token."""
    spellings, counts = np.unique(tokens, return_counts=True)
    is_kept = (counts >= min_count) | np.isin(spellings, tokens[[0, -1]])
    counts = np.append(counts[is_kept], counts[~is_kept].sum())
    order = np.argsort(-counts, kind="stable")
    return np.append(spellings[is_kept], b"")[order], counts[order]


def _load_network(checkpoint: Checkpoint) -> LanguageNetwork:
    options, encoder, output = lstm_network.load_parts(checkpoint)
    if output is None:
        raise ValueError(f"model={checkpoint.name!r} has no output layers. Use LSTMLanguageModel(model).fit(X).")
    return LanguageNetwork(options, encoder, output)


@torch.no_grad()
def _compute_log_likelihood(network: LanguageNetwork, corpus: Corpus) -> float:
    """The mean over the targets, each with the weight of its row."""
    total, total_weight, order = 0.0, 0.0, np.argsort(-corpus.windows.lengths, kind="stable")
    for part in split_batches(corpus.windows.lengths[order], _MAX_TOKENS):
        losses, window_indices = network.compute_losses(corpus.windows[order[part]])
        target_weights = corpus.weights[order[part]][window_indices]
        total, total_weight = total - float(losses.cpu().numpy() @ target_weights), total_weight + target_weights.sum()
    return float(total / total_weight)
