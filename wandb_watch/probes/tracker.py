"""`GradientTracker`: every step's gradients, summed up once an epoch."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ..capture import optimizers
from ..capture.entries import Entries
from ..capture.gradients import Gradient, GradientProbe
from ..capture.sites import Sites
from ..messages import Messages
from ..options import Options, whole_number
from ..publish.run import active_run, check_run
from ..record.keys import make_key
from ..reduce import running
from ..reduce.meter import Meter
from ..reduce.parts import Partials, Piece
from ..reduce.transfer import Transfer
from .epochs import EpochRows

_OPTIONS = Options(log=frozenset(), reducers=(running.SPREAD,))


class _WithoutBiases(Sites):
    def chosen(self, name: str, prefix: str) -> bool:
        """Leaves out `bias`, `in_proj_bias` and `bias_ih_l0`, but not the weight of a module named like them."""
        return "bias" not in name.rpartition(".")[2].split("_")


def _all_finite(norms: list[Piece]) -> Tensor | bool:
    """A flag that stays on the device, if any norm is on one."""
    on_host = all(math.isfinite(norm) for norm in norms if not isinstance(norm, Tensor))
    held = [norm for norm in norms if isinstance(norm, Tensor)]
    return torch.stack([norm.to(held[0].device) for norm in held]).isfinite().all() & on_host if held else on_host


class _Follower:
    """The tracker's hooks and sums. The hooks hold on to this, so the tracker itself can go out of scope."""

    def __init__(self, model: nn.Module, keep_bias: bool, messages: Messages) -> None:
        self._messages = messages
        self._sites = (Sites if keep_bias else _WithoutBiases)({"": model}, _OPTIONS, messages)
        self._sites.refresh_parameters()
        self._running: dict[torch.device, running.Running] = {}
        entries = Entries(messages)
        self._probe = GradientProbe(self._sites, _OPTIONS, Meter(messages), entries, messages)
        self.add = entries.hook(self._add, "track the gradients")
        self.take = entries.hook(self._take, "sum up the gradients")
        self._probe.track(True, False)
        optimizers.listen(self)  # which is also how the loss scale becomes known

    def close(self) -> None:
        optimizers.stop_listening(self)
        self._probe.track(False, False)
        self._probe.reading = None

    def _ignore(self, optimizer: Any, has_closure: bool = False) -> None:
        """The user says when a step is taken."""

    before_step = after_step = before_scaled_step = after_scaled_step = after_closure = _ignore

    def _add(self, optimizer: Any) -> None:
        sites, probe = self._sites, self._probe
        if probe.reading is None and sites.refresh_parameters():
            probe.rehook()
        if sites.foreign:
            self._messages.warn(f"{sites.foreign} keeps gradients where GradientTracker cannot read them rightly.")
            return
        held = None if optimizer is None else {id(p) for group in optimizer.param_groups for p in group["params"]}
        stepped = {site.name: site for key, site in sites.by_id.items() if held is None or key in held}
        probe.ensure(set(stepped))
        if probe.reading is not None:
            probe.reading.stepped |= stepped.keys()
            gradients = {name: each for name, each in probe.reading.gradients.items() if name in stepped}
            if any(stepped[name].shards > 1 for name in gradients):
                self._messages.say("of a sharded parameter, GradientTracker follows only this rank's shard.")
            self._count(gradients)

    def _count(self, gradients: dict[str, Gradient]) -> None:
        by_device: dict[torch.device, dict[str, Tensor]] = {}
        for name, gradient in gradients.items():
            for parts in (gradient.partials or {}).values():
                for vector in parts["spread"].pieces if "spread" in parts else ():
                    assert isinstance(vector, Tensor)
                    by_device.setdefault(vector.device, {})[name] = vector
        # Under a loss scale, an overflow is routine, and the scaler throws the step away.
        scaled = [gradient.norm for gradient in gradients.values() if gradient.scale is not None]
        taken = _all_finite(scaled)
        for device, spreads in by_device.items():
            if device not in self._running:
                self._running[device] = running.Running(device)
            self._running[device].add(spreads, taken)

    def _take(self) -> dict[str, dict[str, float]]:
        tables, self._running = self._running, {}
        partials = Partials()
        for table in tables.values():
            partials.update(table.partials())
        return running.describe(Transfer(partials).totals())


class GradientTracker:
    """Running statistics of each parameter's gradient: call `update` every step, and `report` every epoch.

    Gradients are read when `backward` ends, so they are unscaled, averaged over ranks and not yet clipped.
    Reports go to `run` (None for the current W&B run, False for none), and to `writer`, a TensorBoard
    `SummaryWriter`. With `commit`, each is a W&B row of its own.
    """

    def __init__(
        self, model: nn.Module, keep_bias: bool = False, *, run: Any = None, writer: Any = None, commit: bool = False
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}.")
        if not isinstance(keep_bias, bool):
            raise TypeError(f"keep_bias must be True or False; got {keep_bias!r}.")
        check_run(run)
        if writer is not None and not hasattr(writer, "add_scalar"):
            raise TypeError(f"writer must be a TensorBoard SummaryWriter; got {writer!r}.")
        self._run, self._writer, self._commit = run, writer, commit
        self._messages = Messages()
        self._rows: EpochRows | None = None
        self._epoch = 0
        self._follower = _Follower(model, keep_bias, self._messages)
        self._finalizer = weakref.finalize(self, self._follower.close)

    def update(self, optimizer: Any = None) -> None:
        """Count the latest backward pass's gradients as one step; only those of `optimizer`, if it is given."""
        self._follower.add(optimizer)

    def report(self, epoch: int | None = None) -> dict[str, float]:
        """Publish and return the statistics since the last report. `epoch`, their x value, counts up from 0."""
        epoch = self._epoch if epoch is None else whole_number("epoch", epoch, 0)
        self._epoch = epoch + 1
        values: dict[str, float] = {}
        for name, found in (self._follower.take() or {}).items():
            mean, std = found.pop("mean"), found.pop("std")
            band = {"mean": mean, "mean_std_dev_up": mean + std, "mean_std_dev_down": mean - std}
            for section, statistics in (("gradient_distributions", band), ("other_gradient_stats", found)):
                values.update({make_key(f"{section}/{part}", name): value for part, value in statistics.items()})
        if values:
            self._publish(values, epoch)
        return values

    def close(self) -> None:
        """Remove the hooks. That also happens when the tracker goes out of scope."""
        self._finalizer()

    def _publish(self, values: dict[str, float], epoch: int) -> None:
        with self._messages.guard("write the gradient report to TensorBoard"):
            for key, value in values.items() if self._writer is not None else ():
                self._writer.add_scalar(key, value, epoch)
        with self._messages.guard("publish the gradient report to W&B"):
            if self._run is not False and (run := active_run(self._run)) is not None:
                if self._rows is None or self._rows.run is not run:
                    self._rows = EpochRows(run, self._commit, self._messages)
                self._rows.add(values, epoch)

    def __enter__(self) -> GradientTracker:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A tracker that is stored on its model must not stop the model from being saved or copied."""
        return type(None), ()
