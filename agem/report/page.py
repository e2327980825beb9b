"""Self-contained HTML pages. Every value is escaped, and a page's policy forbids scripts and requests."""

from collections.abc import Sequence
from functools import cache

import jinja2
import yaml

from agem import text
from agem.evaluation.results import Thumbnail
from agem.report import charts, summary
from agem.report.record import RunRecord
from agem.report.trend import RunSummary


def render_report(record: RunRecord, runs: Sequence[RunSummary]) -> str:
    return (
        _environment()
        .get_template("report.html")
        .render(
            record=record,
            runs=runs,
            charts=charts,
            headline=summary.headline(record),
            config=yaml.safe_dump(record.config, sort_keys=False),
        )
    )


def render_contact_sheet(snapshot: int, rows: Sequence[tuple[Thumbnail, Sequence[tuple[Thumbnail, float]]]]) -> str:
    return _environment().get_template("search.html").render(snapshot=snapshot, rows=rows)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("agem.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "points": text.points,
        "signed": text.signed,
        "thousands": "{:,}".format,
        "duration": text.duration,
    }
    return environment
