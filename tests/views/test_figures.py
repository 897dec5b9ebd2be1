"""How figures and their intervals are worded."""

from regraft.fitting.results import FitReport, FitStep, FitText, TextScore
from regraft.results import Estimate
from regraft.views.checks import interval
from regraft.views.fits import details_of


def test_a_fit_shows_no_interval_from_a_few_passages():
    code = TextScore(divergence=0.02, interval=(0.02, 0.02))
    score = TextScore(divergence=0.01, interval=(0.000096, 0.03), kinds={"code": code})
    text = FitText(teacher="tuned", source="self", passages=40, held_out=8, tokens=900, held_out_kinds={"code": 1})
    fit = FitReport(texts=[text], steps=[FitStep(name="plain", scores=[score], divergence=0.01, kept=True)])
    assert [row[:4] for row in details_of(fit)] == [
        ["its own text", "8", "0.0100", "0.0001 to 0.0300"],
        ["its own text: code", "1", "0.0200", ""],
    ]


def test_a_point_is_not_called_an_interval():
    assert interval(Estimate(value=0.5, low=0.25, high=0.75), ".2f", " nats") == "0.50 nats (95%: 0.25 to 0.75)"
    assert interval(Estimate(value=0.5, low=0.5, high=0.5), ".2f", " nats") == "0.50 nats"
