"""Jinja templates for the report, the dashboard page and notebooks. All values are autoescaped."""

import jinja2

from daskstack import formatting

_environment = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters.update(
    pluralize=formatting.format_count,
    duration=formatting.format_duration,
    fixed=formatting.format_fixed,
    metric_name=formatting.format_metric_name,
    number=formatting.format_number,
)


def render_template(template: str, **context: object) -> str:
    return _environment.get_template(template).render(context)
