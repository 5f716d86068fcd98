"""Renders the HTML templates, with all text escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from tailwise.report.wording import format_count, format_interval, format_percent


def render_template(template: str, **context: Any) -> bytes:
    """The UTF-8 page that the file ``template`` gives with the variables in ``context``."""
    environment = Environment(
        loader=PackageLoader("tailwise.report"), autoescape=True, undefined=StrictUndefined
    )
    environment.filters.update(
        percent=format_percent,
        interval=format_interval,
        counted=format_count,
        number="{:,}".format,
    )
    return environment.get_template(template).render(context).encode("utf-8", "backslashreplace")
