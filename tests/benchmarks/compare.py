"""Time and peak memory of `wandb-watch compare -o page.html` on a large sweep.

    python tests/benchmarks/compare.py [--runs 200] [--samples 1000] [--keys 500] [--log-freq 100]

Each run has a record of its own, with a gradient norm for every step. The real client writes one W&B run
file with all the samples in it, and the runs share that through hard links, so it is in the page cache.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(
    WANDB_MODE="offline",
    WANDB_SILENT="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
)

import numpy as np
import wandb

from wandb_watch.record.events import Finding, Sample, Step
from wandb_watch.record.format import HEADER, Encoder
from wandb_watch.sweeps.summary import LAYER_STATISTICS, WORST


def key_names(count):
    """All are of the statistics that runs are compared on, which is the worst case."""
    layers = [f"{s}/blocks.{i // 4}.layer{i % 4}" for i in range(count) for s in LAYER_STATISTICS]
    return [*WORST, *layers][:count]


def write_run_file(folder, keys, options):
    rng = np.random.default_rng(0)
    with wandb.init(dir=folder) as run:
        for i in range(options.samples):
            row = dict(zip(keys, rng.random(len(keys)).tolist(), strict=True))
            run.log({**row, "watch/step": i * options.log_freq, "loss": 1 / (i + 1)})
    return next(Path(run.dir).parent.glob("run-*.wandb"))


def write_sweep(folder, options):
    keys = key_names(options.keys)
    run_file = write_run_file(folder / "client", keys, options)
    rng, every = np.random.default_rng(0), options.log_freq
    steps = [
        b"".join(Encoder().event(Step(step, 1 + rng.random())) for step in range(i * every, (i + 1) * every))
        for i in range(options.samples)
    ]
    for n in range(options.runs):
        files = folder / "wandb" / f"offline-run-20260101_000000-r{n}" / "files"
        files.mkdir(parents=True)
        os.link(run_file, files.parent / f"run-r{n}.wandb")
        encoder, failing = Encoder(), n % 20 > 14
        config = {"lr": 1e-4 * 1.5 ** (n % 20), "width": 64 * (1 + n // 20)}
        frames = [HEADER, encoder.meta({"config": config, "run": {"id": f"r{n}", "name": f"run-{n}"}})]
        for i, between in enumerate(steps):
            values = (1 + rng.random(len(keys))) * np.exp(failing * max(i / options.samples - 0.5, 0) * 10)
            frames += [between, encoder.event(Sample(i * every, dict(zip(keys, values.tolist(), strict=True))))]
        if failing:
            frames.append(encoder.event(Finding("activation_growth", "warning", "blocks.0", 10, "It grows.")))
        (files / "watch-0.wwr").write_bytes(b"".join(frames))
    return run_file.stat().st_size


def main():
    parser = argparse.ArgumentParser()
    for name, default in {"runs": 200, "samples": 1000, "keys": 500, "log-freq": 100}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the sweep, or to find it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        if not (folder / "wandb").exists():
            (folder / "client").mkdir(parents=True)
            print(f"each run file has {write_sweep(folder, options) / 1e6:.0f} MB")
        for more in ([], ["-o", folder / "sweep.html"]):
            command = [sys.executable, "-c", "from wandb_watch.cli import main; main()", "compare", folder / "wandb"]
            start = time.perf_counter()
            _, status, used = os.wait4(subprocess.Popen([*command, *more], stdout=subprocess.DEVNULL).pid, 0)
            assert status == 0
            print(
                f"{'table and page' if more else 'table'}: {time.perf_counter() - start:.1f} s "
                f"({used.ru_utime + used.ru_stime:.1f} s of CPU), {used.ru_maxrss / 1024:.0f} MB at most"
            )
        print(f"the page has {(folder / 'sweep.html').stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
