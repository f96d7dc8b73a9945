"""The demo's training run, through the real W&B client."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import wandb

from ..watcher import watch
from .gpt import GPT, next_token_loss
from .text import batches

Meddle = Callable[[GPT, int], None]


def growing_head(start: int, block: int = 1, head: int = 2, steps: int = 200) -> Meddle:
    """A planted fault: for `steps` steps from `start`, one head's q and k weights grow by 2% a step."""

    def meddle(model: GPT, step: int) -> None:
        if start <= step < start + steps:
            attention: Any = model.blocks[block].attn
            attention.qkv_proj.weight.detach().unflatten(0, (3, attention.n_heads, -1))[:2, head] *= 1.02

    return meddle


def start_run(name: str, config: dict[str, Any], folder: Path, online: bool) -> Any:
    """A W&B run that never asks for a login."""
    folder = folder.absolute()  # the W&B service keeps the working folder in which it was started
    folder.mkdir(parents=True, exist_ok=True)
    quiet = {} if online else {"x_disable_stats": True, "x_disable_meta": True}
    settings = wandb.Settings(silent=True, console="off", **quiet)  # type: ignore[arg-type]
    mode: Any = "online" if online else "offline"
    return wandb.init(project="wandb-watch-demo", name=name, config=config, dir=folder, mode=mode, settings=settings)


def train(run: Any, advance: Callable[[float], None], meddle: Meddle | None = None, **options: Any) -> Path:
    """Train as `run.config` says, finish the run, and return its folder. `meddle` runs before each step."""
    with run:
        config = run.config
        torch.manual_seed(config.get("seed", 0))
        model = GPT(width=config.get("width", 64))
        optimizer = torch.optim.AdamW(model.parameters(), lr=config.lr)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
        watch(model, log_freq=10, **options)
        for step, batch in zip(range(config.steps), batches(), strict=False):
            if meddle is not None:
                meddle(model, step)
            loss = next_token_loss(model, batch)
            optimizer.zero_grad()
            loss.backward()
            if config.get("clears_too_late"):
                optimizer.zero_grad()
            optimizer.step()
            warm_up.step()
            run.log({"loss": loss.item()})
            advance(loss.item())
        return Path(run.dir).parent
