"""The report as one HTML page, with its figures inside it and no scripts."""

import base64

import jinja2
from markupsafe import Markup
from matplotlib.figure import Figure

from gcdm_fast import __version__
from gcdm_fast.analysis import plots
from gcdm_fast.analysis.accuracy import accuracy_at
from gcdm_fast.analysis.drawing import encode, legible
from gcdm_fast.analysis.results import Report, claims
from gcdm_fast.analysis.rules import RULE_TITLES
from gcdm_fast.analysis.uncertainty import SIGNALS


def render_page(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gcdm_fast.analysis"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_plain_text,
    )
    environment.filters.update(figure=_data_address, number=_number)
    # Models that share a note are listed under it together.
    notes: dict[tuple[str, str], list[str]] = {}
    for name, own in report.notes.items():
        for note in own.items():
            notes.setdefault(note, []).append(name)
    return environment.get_template("report.html").render(
        models=report.models,
        comparisons={(pair.model, pair.baseline): pair for pair in report.comparisons},
        notes=notes,
        plots=plots,
        claims=claims,
        accuracy_at=accuracy_at,
        rule_titles=RULE_TITLES,
        signals=SIGNALS,
        version=__version__,
    )


def _plain_text(value: object) -> object:
    return legible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _data_address(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(encode(figure, "svg")).decode()


def _number(value: float | None, spec: str = ".2f") -> str:
    return "n/a" if value is None else format(value, spec).replace("-", "\N{MINUS SIGN}")
