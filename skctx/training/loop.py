"""The training loop. It depends on no task: it takes a module, a loss over example indices, and the examples' costs."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from skctx._utils.batching import split_batches
from skctx._utils.progress import create_progress_bar
from skctx.training.callbacks import FitReporter, History
from skctx.training.checkpoints import CheckpointFile
from skctx.training.distributed import ProcessGroup
from skctx.training.sampling import Sampler
from skctx.training.settings import ParameterGroup, Settings
from skctx.training.stopping import EarlyStopping, Validation
from skctx.training.updater import LossFunction, Updater

_LOGGING_SECONDS = 1.0  # between two reads of the loss, each of which synchronizes with the device


@dataclass(frozen=True)
class FitContext:
    """What a fit communicates with: callbacks, other ranks, and its saved state."""

    reporter: FitReporter | None = None
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    checkpoint_file: CheckpointFile | None = None


@dataclass
class _Progress:
    history: History = field(default_factory=list)
    step: int = 0  # the number of completed batches, in all epochs
    epoch_seconds: float = 0.0


class TrainingLoop:
    """Minimizes the loss with AdamW. With `validate` and `settings.stop_early`, it keeps the best epoch's weights."""

    def __init__(
        self,
        module: nn.Module,
        compute_loss: LossFunction,
        sampler: Sampler,
        settings: Settings,
        groups: Sequence[ParameterGroup],
        validate: Callable[[], Validation] | None,
        context: FitContext,
    ) -> None:
        self._module, self._compute_loss, self._sampler, self._validate = module, compute_loss, sampler, validate
        self._settings = replace(settings, is_weighted=settings.is_weighted or sampler.is_weighted)
        self._reporter, self._process_group, self._file = (
            context.reporter,
            context.process_group,
            context.checkpoint_file,
        )
        self._step_count = settings.epochs * sampler.count_batches(settings)
        self._updater = Updater(groups, self._settings, self._step_count, context.process_group)
        self._stopping, self._progress = EarlyStopping(self._updater.parameters), _Progress()

    def run(self) -> History:
        self._process_group.broadcast_tensors(self._module.parameters())  # machines may round a fitted head differently
        if self._file and (state := self._file.pop_state()):
            self._restore_state(state)
            if "updater" not in state:  # that fit ended
                return self._progress.history
            del state
        elif self._validate and self._settings.stop_early and self._settings.validates_start:
            self._run_validation(self._validate)

        self._module.train()
        is_stopped = self._run_epochs()
        self._module.zero_grad()  # frees the gradients' memory
        self._stopping.restore_best_weights()
        if not is_stopped:  # callbacks are not among a fit's inputs, so a fit without them must be able to continue
            self._save_state(is_final=True)
        return self._progress.history

    def _run_epochs(self) -> bool:
        """Whether a callback stopped the training."""
        rng, history = np.random.default_rng(self._settings.seed), self._progress.history
        verbose = self._process_group.rank == 0 and self._settings.verbose
        with create_progress_bar(verbose, self._step_count, "Training") as bar:
            bar.update(self._progress.step)
            for epoch_index in range(self._settings.epochs):
                batches = self._sampler.sample_batches(self._settings, rng)
                if self._stopping.should_stop:
                    break
                if epoch_index < len(history):  # it ended before an interruption
                    if self._reporter:
                        self._reporter.skip_epoch()
                    continue
                if self._reporter:
                    self._reporter.begin_epoch()
                self._run_epoch(batches[self._progress.step - epoch_index * len(batches) :], bar)
                self._save_state()
                if self._reporter and self._process_group.compute_sum([self._reporter.end_epoch(history)])[0]:
                    return True
        return False

    def _run_epoch(self, batches: list[np.ndarray], bar: Any) -> None:
        progress, logging_time = self._progress, time.perf_counter()
        epoch, start_time = len(progress.history) + 1, logging_time - progress.epoch_seconds
        for batch in batches:
            self._updater.run_step(self._compute_loss, self._split_batch(batch), progress.step)
            progress.step, progress.epoch_seconds = progress.step + 1, time.perf_counter() - start_time
            if time.perf_counter() - logging_time > _LOGGING_SECONDS:
                bar.set_postfix_str(self._describe_epoch(epoch, self._updater.read_mean_loss()), refresh=False)
                logging_time = time.perf_counter()
            bar.update()
            if self._file and self._file.is_due:
                self._save_state()
        record = {"epoch": epoch, "loss": self._updater.read_mean_loss(reset=True)}
        if self._validate:
            record["validation_score"] = self._run_validation(self._validate).score
        progress.history.append(record | {"seconds": time.perf_counter() - start_time})
        progress.epoch_seconds = 0.0
        bar.set_postfix_str(self._describe_epoch(epoch, record["loss"]), refresh=False)

    def _split_batch(self, batch: np.ndarray) -> list[np.ndarray]:
        """The examples of each forward pass on this rank."""
        if not self._settings.is_separable:
            return [batch] if self._process_group.rank == 0 else []
        shard = self._process_group.select_shard(batch)
        parts = split_batches(self._sampler.costs[shard], self._settings.max_tokens, padded=self._settings.padded)
        return [shard[part] for part in parts]

    @torch.no_grad()
    def _run_validation(self, validate: Callable[[], Validation]) -> Validation:
        self._module.eval()
        validation = Validation(*self._process_group.broadcast(validate()))  # all ranks must stop at the same epoch
        self._module.train()
        if self._settings.stop_early:
            self._stopping.record(validation)
        return validation

    def _describe_epoch(self, epoch: int, loss: float) -> str:
        history, description = self._progress.history, f"epoch {epoch}, loss {loss:.3f}"
        if self._validate and history:
            description += f", validation score {history[-1]['validation_score']:.3f}"
        return description

    def _save_state(self, *, is_final: bool = False) -> None:
        if self._file:
            weights = [parameter.detach() for parameter in self._updater.parameters]
            state = {"seed": self._settings.seed, "weights": weights, "progress": asdict(self._progress)}
            if not is_final:
                state |= {"updater": self._updater.get_state(), "stopping": self._stopping.get_state()}
            self._file.write_state(state)

    @torch.no_grad()
    def _restore_state(self, state: dict[str, Any]) -> None:
        for parameter, weight in zip(self._updater.parameters, state["weights"], strict=True):
            parameter.copy_(weight)
        self._progress = _Progress(**state["progress"])
        if "updater" in state:
            self._updater.set_state(state["updater"])
            self._stopping.set_state(state["stopping"])
