"""`wandb-watch report`."""

from __future__ import annotations

from pathlib import Path

import click

from ..messages import printable
from .common import BadInput, open_record


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@click.option("-o", "--output", type=click.Path(path_type=Path), default="report.html", show_default=True)
def report(run: Path, output: Path) -> None:
    """Write the report of RUN, a W&B run folder or a record, as one HTML file.

    The run may be finished, killed or still training. The page needs no network and no account.
    """
    from ..charts.report import report as draw

    record = open_record(run)
    try:
        draw(record, output)
    except (OSError, RuntimeError) as error:
        raise BadInput(f"Could not write the report: {error}") from error
    click.echo(f"Wrote {printable(str(output))}")
