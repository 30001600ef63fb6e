import math

from pytest import approx
from scipy.stats import entropy

from leyden.lab.analysis.fidelity import fidelities
from leyden.lab.records.folder import RecordFolder
from leyden.lab.report.study import studies
from leyden.lab.workloads import Fidelity
from tests.lab.mock import Mock
from tests.lab.test_compare import BASE, compared
from tests.running import invoke


def test_the_closer_arm_is_found(tmp_path):
    mocks = {"whole": Mock(**BASE), "coarse": Mock(skew=0.3, **BASE), "fine": Mock(skew=0.05, **BASE)}
    advice = compared(tmp_path, mocks, [Fidelity(requests=8, output_tokens=10)], starts=2)[-1]
    (study,) = studies(RecordFolder(tmp_path))
    _, found = fidelities(study.evidence, "fidelity")
    assert {arm: (one.same_replies, one.first_difference) for arm, one in found.items()} == {
        "whole": (8, None),
        "coarse": (0, 6),
        "fine": (8, None),
    }
    assert math.isclose(found["coarse"].agreement, 5 / 6)
    assert found["whole"].divergence == 0
    assert found["coarse"].divergence == approx(entropy([0.7, 0.3], [0.4, 0.6]))
    assert (advice.verdict, advice.leader) == ("winner", "fine")
    assert "| fidelity | coarse | 0 of 8 | token 6" in invoke("report", tmp_path, "--format", "markdown").stdout
    assert not any("w3" in path.read_text() for path in tmp_path.glob("run-*.json"))
