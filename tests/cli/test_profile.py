import json

import pytest

from tests.running import leyden


def test_profile_accounts_for_all_the_time_and_names_each_limit(hybrid):
    report = json.loads(leyden("profile", hybrid, "--prompt-tokens", 1100, "--streams", 3, "--json", check=True).stdout)
    assert set(report["ceilings"]) == {"read", "float32", "int16", "int8"}
    for phase in (report["prefill"], report["decode"]):
        assert sum(row["ms_per_token"] for row in phase["ops"]) == pytest.approx(1000 / phase["tokens_per_second"])
        assert all(row["ms_per_token"] > 0 for row in phase["ops"])
    limits = {row["op"]: row.get("limit") for row in report["prefill"]["ops"]}
    assert [limits[op] for op in ("linear BF16 120x44", "moe BF16 28x44", "rms_norm")] == ["int16", "float32", None]
    assert "do not fit the context" in leyden("profile", hybrid, "--prompt-tokens", 9000).stderr
