"""The HTML pages, as files and in a browser."""

import contextlib
import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
import torch

import regraft
from regraft import RegraftError
from regraft.formats.receipt import read_receipt
from regraft.views import VIEWS, view_of_command
from regraft.views.pages.charts import Axis, Series, plot
from support import saes, tiny
from support.cli import run

NASTY = "<img src=x onerror=alert(1)>&amp;{{7*7}}"
FITTED_MERGE = Path(__file__).parents[1] / "frozen" / "v2" / "fits" / "merge"
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
# Each page is shown in a frame of a phone's width, and measured from outside, since a page runs no script.
MEASURE = """<script>onload = () => document.body.textContent = JSON.stringify([...frames].map(frame => ({
  overflow: frame.document.documentElement.scrollWidth - frame.innerWidth,
  pictures: [...frame.document.querySelectorAll("svg")].map(svg => svg.getBoundingClientRect().width),
  foreign: frame.document.querySelectorAll("img, script, link, iframe").length,
  paper: frame.getComputedStyle(frame.document.body).backgroundColor,
  ink: frame.getComputedStyle(frame.document.body).color,
  text: frame.document.body.innerText,
})))</script>""".replace("[...frames]", "Array.from({length: frames.length}, (_, at) => frames[at])")


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    tuned = NASTY if os.name != "nt" else "&amp;{{7}}"
    with contextlib.chdir(folder):
        for model, name in ((tiny.build(), "base"), (tiny.plant(tiny.build(), "q_proj", "up_proj"), tuned)):
            tiny.save(tiny.tokenizer(), tiny.save(model.bfloat16(), folder / name))
        logits = 3 * tiny.noise(300, 3)
        labels = torch.multinomial((logits / 2).softmax(1), 1, generator=torch.Generator().manual_seed(0))
        rows = [{"logits": row.tolist(), "label": int(label)} for row, label in zip(logits, labels, strict=True)]
        run("calibrate", "--logits", tiny.write_rows(folder / "logits.jsonl", rows), "-o", "calibrate")
        run("extract", "base", tuned, "-o", "extract")
        run("apply", "base", "extract", "-o", "apply")
        run("adapter", "resize", "extract", "--rank", 1, "-o", "resize")
        run("merge", "base", tuned, "--method", "slerp", "--set", "t=[0, 1]", "-o", "merge")
        run("merge", "base", tuned, "--method", "slerp", "--set", "t=0.25", "-o", "halfway")
        text = tiny.write_rows(folder / "text.jsonl", tiny.sentences(12))
        fitting = ["--text", text, "--text", text, "--fit", "layers", "--trials", 1]
        run("merge", "base", tuned, *fitting, "-o", "fitted")
        experts = [{"source_model": "base"}, {"source_model": tuned}]
        regraft.moe({"base_model": "base", "gate_mode": "random", "experts": experts}, "moe")
        run("quantize", "base", "--to", "fp8", "-o", "quantize")
        run("diff", "base", tuned, "--html", "diff.html")
        run("compare", "base", tuned, "--max-tokens", 200, "--html", "compare.html")
        tiny.save(tiny.tokenizer(80), folder / "donor")
        run("transplant", "base", "donor", "--method", "mean", "-o", "transplant")
        run("audit", "base", "donor", "transplant", "--weights-only", "--html", "audit.html")
        for seed in (0, 1):
            classifier = tiny.disturb(tiny.build("bert-classifier"), size=0.05, seed=seed)
            tiny.save(tiny.tokenizer(), tiny.save(classifier, folder / f"run{seed}"))
        labelled = [{"text": text, "label": at % 2} for at, text in enumerate(tiny.sentences(100))]
        run("soup", "run0", "run1", "--data", tiny.write_rows(folder / "data.jsonl", labelled), "-o", "soup")
        saes.manual_inputs(folder)
        run("sae", "scan", "base", "sae", "--text", "corpus.jsonl", "-o", "scan")
        outputs = ["calibrate", "extract", "apply", "resize", "merge", "halfway", "fitted", "moe", "quantize"]
        for name in (*outputs, "transplant", "soup", "scan"):
            run("report", name)
            assert regraft.verify(name).ok
    found = {path.stem if path.parent == folder else path.parent.name: path for path in folder.rglob("*.html")}
    return {name: path.read_text(encoding="utf-8") for name, path in found.items()}


@pytest.mark.parametrize(
    ("name", "titles"),
    [
        ("diff", ["a merged LoRA of rank 2", "Change by layer and module", "against the noise floor"]),
        ("extract", ["a merged LoRA of rank 2", "Error against rank", "against the noise floor"]),
        ("compare", ["agrees with base on", "Where the hidden states part", "Answers side by side", "Bits per byte"]),
        ("merge", ["merge is a slerp merge of base and", "The t of each layer", "merge_method: slerp"]),
        ("halfway", ["halfway is a slerp merge of base and", "The weight of each model", ">0.75<", ">0.25<"]),
        ("fitted", ["fitted ", "KL divergence", "without the fit", "fit trials: 1"]),
        ("moe", ["moe is a mixture of experts from base and", "What an expert cannot hold"]),
        ("quantize", ["base takes", "Error by layer and module", "wrote"]),
        ("transplant", ["transplant is base with the tokenizer of donor", "Norms of the new"]),
        ("calibrate", ["lowers its log loss from", "Reliability", "calibrated on 300 rows"]),
        ("audit", ["passes its audit", "Norms of the new and the shared rows"]),
        ("soup", ["its best parent, run", "The sweep", "Reliability"]),
        ("scan", ["features of sae fire on corpus.jsonl", "How often the features fire", "<mark"]),
        ("resize", ["resize holds extract at rank 1, and misses", "Error by layer and module"]),
    ],
)
def test_the_verdict_comes_first_and_then_its_pictures(pages, name, titles):
    body = pages[name].partition("<body>")[2]
    assert titles[0] in re.search("<h1.*</h1>", body)[0]
    assert re.search(".*".join(map(re.escape, titles)), body, re.DOTALL)
    assert titles[1] in re.search("<h2>.*</h2>", body)[0]


def test_no_page_shows_a_next_step_or_a_python_object(pages):
    objects = r"next: |tip: | object at 0x|[\[{]'|\b(None|True)\b|<h1[^>]*>Wrote"
    assert [name for name, page in pages.items() if re.search(objects, html.unescape(page))] == []


def test_a_dry_run_calls_each_model_by_its_name(base, tuned, out):
    assert "base (weight 1) + tuned (weight 1)" in run("merge", base, tuned, "-o", out, "--dry-run").stdout


def fitted_merge(verdicts, evidence):
    """A stored result of two parents, with other verdicts."""
    result = regraft.MergeResult(**read_receipt(FITTED_MERGE, "merge").result)
    texts = [
        text.model_copy(update={"verdict": verdict, "evidence": evidence})
        for text, verdict in zip(result.fit.texts, verdicts, strict=True)
    ]
    steps = [
        step.model_copy(update={"scores": [score.model_copy(update={"exact": exact}) for score in step.scores]})
        for step, exact in ((result.fit.steps[0], 0.25), (result.fit.final, 0.9))
    ]
    return result.model_copy(update={"fit": result.fit.model_copy(update={"texts": texts, "steps": steps})})


@pytest.mark.parametrize(
    ("verdicts", "headline"),
    [
        (["kept"] * 2, '"">merge keeps the skills of first and second<'),
        (["kept", "lost"], '"red">merge has lost the skill of second, and keeps the skill of first<'),
        (["unclear"] * 2, '"">merge may or may not keep the skills of'),
    ],
)
def test_a_fitted_merge_is_headed_by_its_skills(verdicts, headline, tmp_path):
    regraft.report(fitted_merge(verdicts, "KL 0.1"), tmp_path / "page.html")
    assert f"<h1 class={headline}" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("evidence", "by_answers"), [("KL 0.1", False), ("90% exact answers; KL 0.1", True)])
def test_exact_answers_lead_only_where_the_verdict_rests_on_them(evidence, by_answers, tmp_path):
    regraft.report(fitted_merge(["kept"] * 2, evidence), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert re.search("<h2>(.*)</h2>", page)[1] == ("Exact answers" if by_answers else "KL divergence")
    assert ("90% of the answers exactly, against 25% without the fit" in page) == by_answers


def test_a_narrow_log_axis_has_round_ticks():
    (drawn,) = plot("", "", Axis("x"), Axis("y", is_log=True), [Series("", [(0, 0.22), (1, 0.78)])])
    assert [label for _, label in drawn.ticks[1]] == ["0.2", "0.5", "1"]


@pytest.mark.parametrize("command", VIEWS)
def test_a_result_names_the_command_whose_view_shows_it(command):
    result_type = get_type_hints(view_of_command(command))["result"]
    assert command in get_args(result_type.model_fields["command"].annotation)


def test_error_against_rank_is_that_of_a_full_svd(base, tuned, out):
    change = [tiny.tensors_in(tuned)[name] - old for name, old in tiny.tensors_in(base).items()]
    energies = [torch.linalg.svdvals(own).square() for own in change if own.any()]
    expected = [
        (sum(own[rank:].sum() for own in energies) / sum(map(sum, energies))).sqrt().item() for rank in range(4)
    ]
    assert regraft.extract(base, tuned, out).error_by_rank[:4] == pytest.approx(expected, abs=1e-3)


@pytest.mark.skipif(BROWSER is None, reason="there is no Chromium")
@pytest.mark.parametrize("scheme", ["dark", "light"])
def test_in_a_browser(pages, tmp_path, scheme):
    frames = (f'<iframe style="width:360px" srcdoc="{html.escape(page)}"></iframe>' for page in pages.values())
    (tmp_path / "all.html").write_text(f"<meta charset=utf-8>{MEASURE}{''.join(frames)}", encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [
        f"--user-data-dir={tmp_path / 'profile'}",
        f"--blink-settings=preferredColorScheme={int(scheme == 'light')}",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    shown = subprocess.run(
        [BROWSER, *flags, "--dump-dom", (tmp_path / "all.html").as_uri()], capture_output=True, timeout=120
    )
    measured = json.loads(html.unescape(re.search("<body>(.*)</body>", shown.stdout.decode(), re.DOTALL)[1]))
    for name, page in zip(pages, measured, strict=True):
        assert (page["overflow"] <= 0, page["foreign"]) == (True, 0), name
        assert all(250 < width <= 360 for width in page["pictures"]), name
        paper, ink = (sum(map(int, re.findall(r"\d+", page[part]))) for part in ("paper", "ink"))
        assert (ink - paper if scheme == "dark" else paper - ink) > 500
        assert NASTY in page["text"] or name not in ("diff", "extract", "merge", "compare") or os.name == "nt"


def test_a_page_asks_for_nothing_and_names_stay_text(pages):
    for page in pages.values():
        assert not re.search(r"<(img|script|link)|url\(|@import|https?:", page)


def test_a_page_replaces_only_a_page(base, tuned, out):
    before = tiny.snapshot(base)
    assert "is not a page" in run("diff", base, tuned, "--html", base / "config.json", status=2).stderr
    assert tiny.snapshot(base) == before
    with pytest.raises(RegraftError, match=r"has no regraft\.json"):
        regraft.report(base)
    assert regraft.report(regraft.inspect(base), out / "new" / "page.html").size


def test_a_folder_that_has_changed_is_flagged(base, tuned, out):
    regraft.merge([base, tuned], out)
    (out / "config.json").write_text("{}")
    assert "config.json has changed" in regraft.report(out).warnings[0]
    assert "config.json has changed" in (out / "report.html").read_text(encoding="utf-8")
    (out / "model.safetensors").unlink()
    (warning,) = regraft.report(out).warnings
    assert warning.startswith("model.safetensors and config.json have changed or gone")
