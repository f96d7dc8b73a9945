"""The share of dead units in every activation layer, and nothing else."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch

from ...distributed.peers import Peers
from ...messages import Messages
from ...model.sites import Sites
from ...options import Options, whole_number
from ...record.events import Facts, Sample, Step
from ...sampler import Sampler, Sink, meter_for
from .base import Callback
from .loggers import log_scalars


class _Sink(Sink):
    """Hands each sample's dead units to the loggers and to the other callbacks."""

    def __init__(self, trainer: Any, messages: Messages) -> None:
        self._trainer = trainer
        self._messages = messages

    def receive(self, event: Sample | Step | Facts) -> None:
        if not isinstance(event, Sample) or event.skipped:
            return
        dead = {key: value for key, value in event.values.items() if key.startswith("dead_neurons/")}
        if not dead:
            self._messages.warn("DeadNeuronMonitor saw no activation function run, so it has nothing to report.")
        self._trainer.callback_metrics.update({key: torch.tensor(value) for key, value in dead.items()})
        log_scalars(self._trainer.loggers, dead, event.step, self._messages)


class DeadNeuronMonitor(Callback):
    """Log `dead_neurons/SITE`: the percentage of units whose output never exceeded `threshold` in a step's batch.

    The values are also in `trainer.callback_metrics`, where `EarlyStopping` and `ModelCheckpoint` look.
    """

    def __init__(self, log_every_n_steps: int = 100, threshold: float = 0.0) -> None:
        if not isinstance(threshold, numbers.Real) or not math.isfinite(threshold):
            raise ValueError(f"threshold must be a finite number; got {threshold!r}.")
        self.log_every_n_steps: int = whole_number("log_every_n_steps", log_every_n_steps, 1)
        self.threshold: float = float(threshold)
        self._sampler: Sampler | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # A sampler of its own, since a second `watch` would replace the user's.
        log, messages = frozenset({"activations"}), Messages()
        options = Options(self.log_every_n_steps, log, dead_threshold=self.threshold, sentinel=False, units_only=True)
        sites, meter = Sites({"": pl_module}, options, messages), meter_for(options, messages)
        peers = Peers(sites, options, meter, messages)
        self._sampler = Sampler(sites, options, meter, peers, messages, _Sink(trainer, messages))
        self._sampler.start()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._sampler is not None:
            self._sampler.continue_at(trainer.global_step)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # From a GPU or other ranks a sample arrives a step late, and callbacks are about to look for it.
        if self._sampler is not None:
            self._sampler.flush()

    on_validation_start = on_train_epoch_end

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        sampler, self._sampler = self._sampler, None
        if sampler is not None:
            sampler.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def __getstate__(self) -> dict[str, Any]:
        """Hooks cannot be saved or copied, and a module that is must take its trainer's callbacks along."""
        return {**vars(self), "_sampler": None}
