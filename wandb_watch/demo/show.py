"""What `wandb-watch demo` runs and prints."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rich.progress import Progress, TextColumn

from ..charts.report import report
from ..record.load import load
from ..terminal import print_findings, print_layers
from .train import Meddle, growing_head, start_run, train


def run_with_progress(
    name: str, config: dict[str, Any], folder: Path, online: bool, meddle: Meddle | None = None
) -> Path:
    run = start_run(name, config, folder, online)
    with Progress(*Progress.get_default_columns(), TextColumn("loss {task.fields[loss]:.3f}")) as progress:
        task = progress.add_task(name, total=config["steps"], loss=float("nan"))
        return train(run, lambda loss: progress.update(task, advance=1, loss=loss), meddle)


def show_demo(steps: int, folder: Path, online: bool) -> None:
    config = {"lr": 3e-3, "steps": steps}
    healthy = load(run_with_progress("healthy", config, folder, online))
    print_layers(healthy)
    print_findings(healthy)
    start = steps // 3
    print(f"\nAgain, with a fault: from step {start}, head 2 of blocks.1 has its q and k weights grow by 2% a step.")
    faulty = load(run_with_progress("planted-fault", config, folder, online, growing_head(start)))
    print_findings(faulty)
    print("\nAgain, for ten steps, with a mistake in the loop: the gradients are cleared too late.")
    mistaken = {**config, "steps": min(steps, 10), "clears_too_late": True}
    print_findings(load(run_with_progress("mistake", mistaken, folder, online)))
    page = report(faulty, folder / "report.html")
    print(f"\nThe runs are in {folder / 'wandb'}. Open the report in a browser: {page.path}")
