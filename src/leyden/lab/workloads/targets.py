"""What a request must meet to count towards goodput, under the lab's names or AIPerf's."""

import re
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator, Field

_NAMES = {
    "time_to_first_token": "ttft_ms",
    "time_to_first_output_token": "ttfo_ms",
    "inter_token_latency": "itl_ms",
    "request_latency": "latency_ms",
    "output_token_throughput_per_user": "tps_per_user",
}


def _by_our_names(given: Any) -> Any:
    """From a table, or from a text such as "ttft_ms:500 itl_ms:50"."""
    if isinstance(given, str):
        pairs = [re.split("[:=]", pair) for pair in given.replace(",", " ").split()]
        if not all(len(pair) == 2 for pair in pairs):
            raise ValueError("write them as ttft_ms:500 itl_ms:50")
        given = dict(map(tuple, pairs))  # type: ignore[arg-type]
    if not isinstance(given, dict):
        return given
    targets = {_NAMES.get(name, name): limit for name, limit in given.items()}
    if unknown := targets.keys() - _NAMES.values():
        raise ValueError(f"{min(map(str, unknown))} is no target; there are {', '.join(_NAMES.values())}")
    return targets


Targets: TypeAlias = Annotated[dict[str, Annotated[float, Field(gt=0)]], BeforeValidator(_by_our_names)]
