"""What the subcommands share."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..messages import printable

if TYPE_CHECKING:
    from ..record.record import Record


class BadInput(click.ClickException):
    """Exit status 2, as for a wrong argument. Status 1 is kept for a run with findings."""

    exit_code = 2

    def __init__(self, problem: object) -> None:
        super().__init__(printable(str(problem)))


def open_records(path: Path, apart: bool = True) -> list[Record]:
    """A record for each job that wrote there, or one for all."""
    from ..record.format import RecordError
    from ..record.load import join, load, read_runs

    try:
        runs, place = read_runs(path) if apart else ([], path)
        records = [join(run, place / run[0].name if runs[1:] else place) for run in runs] or [load(path)]
    except (RecordError, OSError) as error:
        raise BadInput(error) from error
    if not any(record.settings or record.events for record in records):
        raise BadInput(f"{path} is an empty record, which says nothing about a run.")
    return records


def open_record(path: Path) -> Record:
    return open_records(path, apart=False)[0]


def _strict(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    return [_strict(each) for each in value] if isinstance(value, list | tuple) else value


def echo_json(value: Any) -> None:
    """Print JSON that any parser accepts: non-finite numbers become "nan", "inf" and "-inf"."""
    click.echo(json.dumps(_strict(value), indent=2, default=str))
