"""Formats numbers and lists for the report's sentences."""

from collections.abc import Sequence


def format_percent(rate: float | None, digits: int = 0) -> str:
    """A ``rate`` in 0..1. Only exactly none and exactly all are written as 0% and 100%.

    >>> [format_percent(rate) for rate in (None, 0, 0.001, 0.5, 0.999, 1)]
    ['-', '0%', '<1%', '50%', '>99%', '100%']
    """
    if rate is None:
        return "-"
    step = 10 ** -(digits + 2)
    if 0 < rate <= step / 2:
        return f"<{step:.{digits}%}"
    if 1 - step / 2 <= rate < 1:
        return f">{1 - step:.{digits}%}"
    return f"{rate:.{digits}%}"


def format_interval(interval: tuple[float, float] | None) -> str:
    return "-" if interval is None else f"{interval[0]:.0%} to {interval[1]:.0%}"


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """``count`` with the matching form of a phrase. ``plural`` defaults to an added "s".

    >>> format_count(1, "image"), format_count(1200, "class has", "classes have")
    ('1 image', '1,200 classes have')
    """
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_list(items: Sequence[str], max_count: int = 5) -> str:
    """The first ``max_count`` of ``items`` as a phrase.

    >>> format_list("abc"), format_list("abcd", 2)
    ('a, b and c', 'a, b and 2 more')
    """
    parts = list(items[:max_count])
    if len(items) > max_count:
        parts.append(f"{len(items) - max_count:,} more")
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
