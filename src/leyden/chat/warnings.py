"""What a reply tells its client about the parts of a request that were changed or passed over."""

from collections.abc import Iterable

_MOST = 32


def summarised(warnings: Iterable[str]) -> list[str]:
    """Each once, and not so many that a long history drowns the reply or the log."""
    distinct = list(dict.fromkeys(warnings))
    if len(distinct) <= _MOST:
        return distinct
    return [*distinct[:_MOST], f"There are {len(distinct) - _MOST:,} more warnings."]
