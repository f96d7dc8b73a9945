"""One step under construction. Several optimizers with separate parameters make one step together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..reduce.parts import Max, Min, Part, Partials, Piece, Slot, Sum
from .gradients import Gradient, Reading
from .passes import Seen
from .sites import ParameterSite, Sites
from .weights import Snapshot

# Slots about the step itself. The first two hold each parameter's squared gradient norm.
REPLICATED = Slot("step", "norms", "replicated")
SHARDED = Slot("step", "norms", "sharded")
STATE = Slot("step", "state", "")


@dataclass
class Round:
    sampled: bool
    stepped: set[str] = field(default_factory=set)  # parameters whose optimizer has had its turn
    gradients: dict[str, Gradient] = field(default_factory=dict)
    seen: Seen = field(default_factory=Seen)
    snapshot: Snapshot | None = None
    state: Partials = field(default_factory=Partials)
    uncertain: bool = False  # only the device knows whether the step was skipped

    def take_gradients(self, reading: Reading | None, names: set[str]) -> None:
        """A later backward pass must not replace the gradients that an earlier optimizer stepped with."""
        if reading is not None:
            self.gradients.update({n: g for n, g in reading.gradients.items() if n not in self.stepped})
            reading.stepped |= names
        self.stepped |= names

    def leave_out(self, names: set[str]) -> None:
        """Their optimizer sat this step out, so what is on them is left over from another."""
        for name in names:
            self.gradients.pop(name, None)

    def note(self, optimizer: Any, skipped: bool) -> None:
        """Keep the learning rate, and whether the step was skipped. It was only if every optimizer's was."""
        found_inf = getattr(optimizer, "found_inf", None)  # a fused optimizer skips inside its kernel
        flag: Any = found_inf.reshape(()).clone() if isinstance(found_inf, Tensor) else float(skipped)
        self.uncertain |= skipped or isinstance(found_inf, Tensor)
        parts: dict[str, Part] = {"skipped": Min(flag)}
        if self.sampled and optimizer is not None:
            rates = [group["lr"] for group in optimizer.param_groups if group.get("lr") is not None]
            if rates:
                parts["lr"] = Max(*(r.reshape(()).clone() if isinstance(r, Tensor) else r for r in rates))
        self.state.add(STATE, parts)

    def facts(self, sites: Sites, waiting: set[str]) -> dict[str, list[str]]:
        """The parameters that this step passed by, other than the `waiting`; and the estimated updates."""
        facts = {"update_estimated": self.snapshot.estimated if self.snapshot else []}
        if self.gradients and self.stepped:
            covered = waiting | self.stepped
            trainable = [s.name for s in sites.parameters if s.chosen and getattr(s.get(), "requires_grad", False)]
            facts["no_gradient"] = [name for name in trainable if name not in self.gradients and name not in waiting]
            facts["no_optimizer"] = [name for name in trainable if name not in covered]
        return {name: listed for name, listed in facts.items() if listed}

    def partials(self, parameters: list[ParameterSite], activations: Partials) -> Partials:
        partials = activations
        partials.merge(self.state)
        for site in parameters if self.sampled else ():
            gradient = self.gradients.get(site.name)
            if gradient is not None and gradient.partials:
                partials.merge(gradient.partials)
        if self.snapshot is not None:
            partials.merge(self.snapshot.partials)
        for slot, sharded in ((REPLICATED, False), (SHARDED, True)):
            own = {
                i: gradient
                for i, site in enumerate(parameters)
                if bool(site.shards) == sharded and (gradient := self.gradients.get(site.name)) is not None
            }
            if own:
                partials.add(slot, {"squares": Sum(*_squares(own, len(parameters)))})
        scales = {id(g.scale): g.scale for g in self.gradients.values() if g.scale is not None}
        if scales and self.sampled:
            partials.add(STATE, {"loss_scale": Max(*scales.values())})
        return partials


def _squares(gradients: Mapping[int, Gradient], length: int) -> list[Piece]:
    """Vectors that add up to every parameter's unscaled squared norm: one per device and loss scale."""
    groups: dict[Any, dict[int, Gradient]] = {}
    for position, gradient in gradients.items():
        groups.setdefault((getattr(gradient.norm, "device", None), id(gradient.scale)), {})[position] = gradient
    vectors: list[Piece] = []
    for group in groups.values():
        norm, scale, _ = next(iter(group.values()))
        zero = norm.new_zeros(()) if len(group) < length and isinstance(norm, Tensor) else 0.0
        listed: list[Any] = [group[i].norm if i in group else zero for i in range(length)]
        norms: Any = torch.stack(listed) if isinstance(norm, Tensor) else np.array(listed)
        if scale is not None:
            norms = torch.as_tensor(norms, device=getattr(norm, "device", "cpu"))
            norms = norms / scale.to(norms.device)
        vectors.append(norms * norms)
    return vectors
