"""The pinned values of each ARITHMETIC_VERSION, which are kept in version-N.json.

With LEYDEN_ADD_PINS=1 a test first adds those that are missing. It never replaces one: that takes a new version.
"""

import hashlib
import json
import os
from pathlib import Path

import numpy as np

from leyden.backends.base import ARITHMETIC_VERSION

FILE = Path(__file__).with_name(f"version-{ARITHMETIC_VERSION}.json")


def digest(arrays):
    total = hashlib.sha256()
    for array in map(np.asarray, arrays):
        assert not np.isnan(array).any(), "the bits of a NaN differ between machines"
        total.update(f"{array.dtype.name} {array.shape}".encode())
        total.update(array.tobytes())
    return total.hexdigest()[:16]


def read():
    return json.loads(FILE.read_text()) if FILE.exists() else {}


def check(section, found):
    pinned = read()
    if os.environ.get("LEYDEN_ADD_PINS"):
        pinned[section] = found | pinned.get(section, {})
        FILE.write_text(json.dumps(pinned, indent=1, sort_keys=True) + "\n")
    expected = pinned.get(section, {})

    changed = [name for name in found if name in expected and found[name] != expected[name]]
    assert not changed, (
        f"The bits changed ({section}): {changed}. State that users have saved would be resumed by arithmetic "
        "that would not have made it. Undo the change, or raise ARITHMETIC_VERSION."
    )
    missing = [name for name in found if name not in expected]
    assert not missing, f"{FILE.name} has no pin ({section}) for {missing}. Run this test with LEYDEN_ADD_PINS=1."
    unchecked = [name for name in expected if name not in found]
    assert not unchecked, f"Nothing computes these pins ({section}): {unchecked}."
