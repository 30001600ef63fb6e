import json

import pytest

from tests.running import leyden


def test_profile_accounts_for_all_the_time_and_names_each_limit(hybrid):
    report = json.loads(leyden("profile", hybrid, "--prompt-tokens", 1100, "--streams", 3, "--json", check=True).stdout)
    tiles = {"bfloat16"} if report["kernels"] == "amx" else set()
    assert set(report["ceilings"]) == {"read", "float32", "int16", "int8", *tiles}
    for phase in (report["prefill"], report["decode"]):
        assert sum(row["ms_per_token"] for row in phase["ops"]) == pytest.approx(1000 / phase["tokens_per_second"])
        assert all(row["ms_per_token"] > 0 for row in phase["ops"])
    limits = {row["op"]: row.get("limit") for row in report["prefill"]["ops"]}
    expected = ["bfloat16", "bfloat16", None] if tiles else ["int16", "float32", None]
    assert [limits[op] for op in ("linear BF16 120x44", "moe BF16 28x44", "rms_norm")] == expected
    assert "do not fit the context" in leyden("profile", hybrid, "--prompt-tokens", 9000).stderr
