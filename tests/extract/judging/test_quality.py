import random

from leyden.extract.judging.quality import contrast
from leyden.extract.results import AXES, Judgement, VerdictRow


def judged(rng, rate, spread, sections=40):
    """The facts of a section err together, by `spread`."""
    verdicts = []
    for section in range(sections):
        own = rate + rng.choice([-spread, spread])
        verdicts += [
            VerdictRow(id="f", section=str(section), **dict.fromkeys(AXES, rng.random() < own)) for _ in range(8)
        ]
    return Judgement(judge="j", facts_digest="", verdicts=verdicts, missed={})


def test_equal_runs_tie_even_when_facts_err_together_and_a_wide_gap_is_found(monkeypatch):
    monkeypatch.setattr("leyden.extract.judging.quality.RESAMPLES", 400)
    rng = random.Random(0)
    equal = [contrast(judged(rng, 0.6, 0.35), judged(rng, 0.6, 0.35)) for _ in range(300)]
    assert sum(found["verdict"] != "tie" for found in equal) <= 30
    assert sum(abs(found["gap"]) > 1.96 * found["standard_error"] for found in equal) > 60  # what it would be without
    assert {contrast(judged(rng, 0.5, 0.05), judged(rng, 0.75, 0.05))["verdict"] for _ in range(20)} == {"second"}
    assert contrast(judged(rng, 0, 0, 4), judged(rng, 1, 0, 4))["verdict"] == "undecided"
