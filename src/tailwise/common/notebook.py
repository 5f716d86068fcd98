"""HTML tables for `_repr_html_`, which notebooks call to display an object."""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import islice

MAX_ROW_COUNT = 30


def render_table(
    caption: str, header: Sequence[str], rows: Iterable[Iterable[object]], row_count: int
) -> str:
    """The first `MAX_ROW_COUNT` of ``row_count`` ``rows``, with all text escaped."""
    lines = [
        _render_row("th", header),
        *(_render_row("td", r) for r in islice(rows, MAX_ROW_COUNT)),
    ]
    footer = ""
    if row_count > MAX_ROW_COUNT:
        footer = f"<p>The first {MAX_ROW_COUNT} of {row_count:,} rows.</p>"
    # Jupyter would typeset the text between two dollar signs, except in these classes.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(caption)}</p>'
        f"<table><thead>{lines[0]}</thead><tbody>{''.join(lines[1:])}</tbody></table>{footer}</div>"
    )


def format_value(value: object) -> str:
    """A cell's text. A tuple is an interval.

    >>> [format_value(value) for value in (None, 0.12345, (0.5, 1.0), 12, "cat")]
    ['', '0.123', '0.500 to 1.000', '12', 'cat']
    """
    if isinstance(value, tuple):
        return " to ".join(map(format_value, value))
    if isinstance(value, float):
        return f"{value:z.3f}"
    return "" if value is None else str(value).encode(errors="backslashreplace").decode()


def _render_row(tag: str, values: Iterable[object]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(format_value(v))}</{tag}>' for v in values)}</tr>"
