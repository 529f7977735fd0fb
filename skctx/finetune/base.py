"""The base class of the fine-tuners, which trains. A subclass adds its task and its examples."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from sklearn.callback import with_callbacks
from sklearn.utils import Tags
from torch import Tensor, nn

from skctx._utils.devices import resolve_devices
from skctx._utils.randomness import PrivateRandomState
from skctx._utils.sharing import in_training_context
from skctx._utils.validation import check_choice, check_number
from skctx.finetune.examples import Dataset, Examples, compute_training_logits, predict_logits
from skctx.finetune.export import check_disk_space
from skctx.finetune.fitted import TunedModel
from skctx.finetune.groups import group_parameters
from skctx.finetune.head_types import HEAD_TYPES, HeadOptions, has_stock_head
from skctx.finetune.labels import match_outputs
from skctx.finetune.network import Network
from skctx.finetune.probe import fit_probe
from skctx.models.checkpoint import Checkpoint, read_json, resolve_checkpoint
from skctx.models.spec import resolve_length_rule
from skctx.tasks import Task, load_task, targets
from skctx.text import inputs
from skctx.text.windows import LengthRule
from skctx.training.callbacks import FitReporter, History
from skctx.training.distributed import join_process_group
from skctx.training.loop import FitContext, TrainingLoop
from skctx.training.parameters import EpochRule, check_validation_pair
from skctx.training.runs import ResumableMixin
from skctx.training.sampling import Sampler
from skctx.training.schedules import SCHEDULES
from skctx.training.settings import Settings
from skctx.training.stopping import Validation

_CPU_TRAINING_TOKENS, _GPU_TRAINING_TOKENS = 2048, 8192  # per forward pass
_CPU_LORA_TOKENS = 320  # with no optimizer state for the weights, the activations are most of the memory
EPOCH_RULE = EpochRule(min_epochs=3, min_steps=250)


class LabelledRows(NamedTuple):
    """A Dataset before tokenization."""

    rows: list[Any]
    y: np.ndarray
    encoded: Any
    weights: np.ndarray


@dataclass(eq=False, repr=False, kw_only=True)
class FineTuner(ResumableMixin, TunedModel):
    __metadata_request__fit: ClassVar = {"X_val": True, "y_val": True}
    _probe_epoch_rule: ClassVar = EpochRule(min_epochs=3, min_steps=60, max_epochs=15)

    learning_rate: float = 5e-5
    weight_decay: float = 0.01
    warmup: float = 0.1
    schedule: str = "slanted_triangular"
    layer_decay: float = 1.0
    freeze: int | str = 0
    gradual_unfreezing: bool = False
    lora_rank: int | None = None
    gradient_checkpointing: bool = False

    @with_callbacks
    @in_training_context
    def fit(self, X: Any, y: Any, sample_weight: Any = None, X_val: Any = None, y_val: Any = None) -> Self:
        """Train a private copy of the model on X and y, whose shapes the class's docstring gives.

        Parameters
        ----------
        sample_weight : array of shape (n,), optional
        X_val, y_val : optional
            Data for early stopping, in place of a held-out `validation_fraction` of X.
        """
        device = resolve_devices(self.device)[0]
        with join_process_group(device) as process_group:  # first, so that an error on one rank ends the others
            self._check_parameters()
            check_validation_pair(X_val, y_val)
            X, y, X_val, y_val = map(inputs.materialize_input, (X, y, X_val, y_val))  # callbacks read them again
            is_warm = self.warm_start and hasattr(self, "encoder_")
            if not is_warm:
                self.__dict__.pop("_word_rules", None)  # set by the migration from format 1
            task, data = self._read_training_rows(X, y, sample_weight, is_warm)
            data_val = None if X_val is None else self._read_validation_rows(X, X_val, y_val, task)
            checkpoint = self.encoder_ if is_warm else resolve_checkpoint(self.model, self.revision)
            fit_inputs = checkpoint.digest, is_warm and self._linear, data, data_val
            seed, checkpoint_file = self._prepare_run(fit_inputs, process_group)

            with PrivateRandomState(seed):
                network, head_task = self._load_trainable(checkpoint, task, data.rows, device, is_warm)
            check_disk_space(network)
            training, validation = self._build_datasets(network, task, data, data_val, seed)
            self._initialize_head(network, task, training, head_task)
            previous_history = getattr(self, "history_", None) if is_warm else None
            is_paired = self._is_paired if is_warm else not isinstance(data.rows[0], str)

            def store_fit(estimator: Self, history: History) -> None:
                self._complete_head(network, task, training)
                if estimator is self:  # machines may round differently. A callback's copy may exist on one rank only.
                    process_group.broadcast_tensors(nn.ModuleList(network.list_head_modules()).parameters())
                estimator._store_network(network, task)
                estimator._is_paired = is_paired
                estimator._store_history(history, previous_history)
                inputs.store_column_names(estimator, X)

            settings = self._create_settings(network, task, training, seed)
            reporter = FitReporter(self, X, y, sample_weight=sample_weight, X_val=X_val, y_val=y_val)
            reporter.begin_fit(settings.epochs, store_fit)
            context = FitContext(reporter, process_group, checkpoint_file)
            store_fit(self, self._train(network, task, training, validation, settings, context))
        reporter.end_fit()
        return self

    # The methods that subclasses override.

    def _read_targets(self, y: Any, rows: list[Any], name: str) -> np.ndarray:
        return self._task_class.read_targets(y, rows, name)

    def _align_targets(self, network: Network, examples: Examples, encoded: Any, rule: LengthRule) -> Any:
        """Complete the encoding of targets that depend on the tokenizer."""
        return encoded

    def _create_sampler(self, task: Task, data: Dataset) -> Sampler:
        return Sampler(data.examples.count_tokens(), data.weights)

    def _select_head_options(self, checkpoint: Checkpoint, task: Task, rows: list[Any]) -> HeadOptions:
        """For a new head."""
        return HeadOptions()

    def _initialize_head(self, network: Network, task: Any, training: Dataset, head_task: Any) -> None:
        """Adjust the head to the training data. `head_task` is what it was trained for, or None if it is new."""
        if head_task is not None:
            return
        if network.head_options.is_probe:
            fit_probe(network, task, training)
            return
        bias = task.compute_initial_bias(training.encoded, training.weights)
        if bias is not None and network.output.bias is not None:
            network.output.bias.data.copy_(torch.from_numpy(bias))

    def _complete_head(self, network: Network, task: Any, training: Dataset) -> None:
        """Fit the weights of the head that the loss does not reach, before the head predicts."""

    def _compute_loss(self, network: Network, task: Any, data: Dataset, max_tokens: int) -> tuple[Tensor, float]:
        """The summed loss of a training batch, and the number of its terms. The loop has sampled rows by weight."""
        logits, unit_counts = compute_training_logits(network, data.examples, max_tokens), data.examples.unit_counts
        return task.compute_losses(logits, data.encoded, unit_counts).sum(), task.count_targets(unit_counts).sum()

    def _validate(self, network: Network, task: Any, data: Dataset) -> Validation:
        logits, unit_counts = predict_logits(network, data.examples), data.examples.unit_counts
        score = task.score(data.y, self._decode(task, logits.double().numpy(), data.examples), data.weights)
        if data.encoded is None:
            return Validation(score)
        total = task.compute_losses(logits, data.encoded, unit_counts).numpy() @ data.weights
        return Validation(score, total / (task.count_targets(unit_counts) @ data.weights or 1))

    # Training.

    def _check_parameters(self) -> None:
        ResumableMixin._check_parameters(self)
        TunedModel._check_parameters(self)
        check_number("warmup", self.warmup, 0, 1)
        check_number("layer_decay", self.layer_decay, 0, 1)
        check_choice("schedule", self.schedule, SCHEDULES)
        check_choice("gradual_unfreezing", self.gradual_unfreezing, (True, False))
        check_choice("gradient_checkpointing", self.gradient_checkpointing, (True, False))
        if self.lora_rank is not None:
            check_number("lora_rank", self.lora_rank, 1, integer=True)

    def _read_training_rows(self, X: Any, y: Any, sample_weight: Any, is_warm: bool) -> tuple[Task, LabelledRows]:
        if not (rows := self._read_input(X)):
            raise ValueError("X has 0 sample(s). At least 1 is required.")
        y, class_weight = self._read_targets(y, rows, "y"), getattr(self, "class_weight", None)
        task = load_task(self).update(y) if is_warm else self._task_class.from_targets(y)
        try:
            encoded = task.encode(y, "y")
        except targets.UnknownLabelError as error:
            raise ValueError(
                f"{error} warm_start=True cannot add classes. To keep the tuned encoder under a new head, fit "
                f"{type(self).__name__}(model=old.encoder_), where old is this estimator."
            ) from None
        weights = targets.read_weights(sample_weight, len(y))
        task = task.weight_units(class_weight, y, weights)
        return task, LabelledRows(rows, y, *task.apply_class_weight(class_weight, y, encoded, weights))

    def _read_validation_rows(self, X: Any, X_val: Any, y_val: Any, task: Task) -> LabelledRows:
        inputs.check_columns(X_val, inputs.get_ordered_columns(X), "X_val")
        rows, encoded = self._read_input(X_val), None
        y = self._read_targets(y_val, rows, "y_val")
        with suppress(targets.UnknownLabelError):  # a label that only y_val has counts in the score, not the loss
            encoded = task.encode(y, "y_val")
        class_weight = getattr(self, "class_weight", None) if rows else None
        return LabelledRows(rows, y, *task.apply_class_weight(class_weight, y, encoded, np.ones(len(y))))

    def _build_datasets(
        self, network: Network, task: Task, data: LabelledRows, data_val: LabelledRows | None, seed: int
    ) -> tuple[Dataset, Dataset | None]:
        """The rows for training, and any for validation."""
        dataset, indices = self._build_dataset(network, data), np.flatnonzero(data.weights > 0)
        if data_val is not None:
            return dataset.take(indices), self._build_dataset(network, data_val) if data_val.rows else None
        indices, validation_indices = self._split_validation(indices, task.get_strata(data.y), seed)
        return dataset.take(indices), dataset.take(validation_indices) if len(validation_indices) else None

    def _build_dataset(self, network: Network, data: LabelledRows) -> Dataset:
        rule = resolve_length_rule(network.encoder.checkpoint, self.max_length, self.long_text)
        examples = self._build_examples(network, data.rows, rule)
        return Dataset(examples, data.y, self._align_targets(network, examples, data.encoded, rule), data.weights)

    def _load_trainable(
        self, checkpoint: Checkpoint, task: Task, rows: list[Any], device: str, is_warm: bool
    ) -> tuple[Network, Any]:
        """The network for `task`, and the task that its head was trained for, or None if the head is new."""
        head_type = self._head_type if is_warm else self._select_head_type(checkpoint)
        new_head_options = self._select_head_options(checkpoint, task, rows)
        create_network = partial(self._create_network, checkpoint, head_type, device=device, lora_rank=self.lora_rank)
        if is_warm or HEAD_TYPES[head_type].is_pretrained:
            network = create_network(task)
            network.load_linear_weights(self._linear if is_warm else [])
            return network, load_task(self) if is_warm else task

        if head_task := self._find_trained_head(checkpoint, head_type, task):
            network = create_network(head_task)
            if not network.encoder.missing_weights:
                head_task = self._adopt_head(network, head_task)
                if hasattr(task, "classes"):
                    network.select_outputs(match_outputs(head_task, task))
                return network, head_task
        network = create_network(task, head_options=new_head_options)
        network.output.weight.data.copy_(0.02 * torch.randn(network.output.weight.shape, device="cpu"))
        if network.output.bias is not None:
            torch.nn.init.zeros_(network.output.bias)
        return network, None

    def _find_trained_head(self, checkpoint: Checkpoint, head_type: str, task: Task) -> Task | None:
        """The task of the checkpoint's own head, if that has every output of `task`."""
        if has_stock_head(checkpoint, head_type) and read_json(checkpoint, "config.json").get("architectures"):
            with suppress(ValueError):  # its head is for another task
                head_task = self._read_declared_task(checkpoint)
                return None if match_outputs(head_task, task) is None else head_task
        return None

    def _create_settings(self, network: Network, task: Task, data: Dataset, seed: int) -> Settings:
        precision, device_type = self.precision, network.encoder.device.type
        if precision in ("auto", "int8"):  # int8 is only for predicting
            is_cuda = device_type == "cuda"
            precision = ("bfloat16" if torch.cuda.is_bf16_supported(False) else "float16") if is_cuda else "float32"
        cpu_tokens = _CPU_LORA_TOKENS if self.lora_rank else _CPU_TRAINING_TOKENS
        is_padded = network.encoder.backend.layout != "packed"
        return self._create_loop_settings(
            task.count_targets(data.examples.unit_counts),
            self._probe_epoch_rule if network.head_options.is_probe else EPOCH_RULE,
            validates_start=network.head_options.is_probe,
            is_weighted=task.get_output_weights() is not None,
            seed=seed,
            max_tokens=cpu_tokens if device_type == "cpu" else _GPU_TRAINING_TOKENS,
            padded=is_padded,
            sort_span=8 if is_padded else 1,
            warmup=self.warmup,
            schedule=self.schedule,
            precision=getattr(torch, precision),
        )

    def _train(
        self,
        network: Network,
        task: Task,
        training: Dataset,
        validation: Dataset | None,
        settings: Settings,
        context: FitContext,
    ) -> History:
        def compute_loss(indices: np.ndarray, step: int) -> tuple[Tensor, float]:
            network.set_seed(settings.seed, step, indices[0])
            return self._compute_loss(network, task, training.take(indices), settings.max_tokens)

        def validate(data: Dataset) -> Validation:
            self._complete_head(network, task, training)
            return self._validate(network, task, data)

        if self.gradient_checkpointing:
            network.enable_gradient_checkpointing()
        groups = group_parameters(network, self.layer_decay, self.freeze, self.gradual_unfreezing)
        if not any(group.parameters for group in groups):
            raise ValueError(f"freeze={self.freeze!r} with lora_rank={self.lora_rank} leaves no weight to train.")
        sampler, validator = self._create_sampler(task, training), partial(validate, validation) if validation else None
        return TrainingLoop(network, compute_loss, sampler, settings, groups, validator, context).run()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
