"""Which kernels these are."""

import hashlib
from functools import cache
from pathlib import Path


@cache
def kernel_digest() -> str:
    """Of all this package's source, since the choice of tiles and fusions decides the bits as the kernels do."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
