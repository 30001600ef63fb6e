"""Tools that run on their vendor's servers, such as web search. A request may list them, but nothing here runs them."""

import logging
from functools import lru_cache

log = logging.getLogger(__name__)


@lru_cache(64)
def skip_hosted(kind: str) -> None:
    """Warns once for each kind."""
    log.warning("Tools of the type %r run on their vendor's servers; the model is not offered them", kind[:80])
