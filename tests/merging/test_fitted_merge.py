"""Merges that are fitted to text, judged by stock transformers on text that regraft never saw."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import regraft
from regraft import RegraftError
from regraft.fitting import distill, regression, sequential
from regraft.merging.fit.search import search_recipe
from regraft.views.fits import fit_facts
from regraft.views.merging import _summary
from support import tiny
from support.cli import run
from support.fits import sequences, stock_kl, watch_splits
from support.skills import WORDS, distance, make_family

"""The two parents' texts and the base's have words of their own."""
QUICK = {"trials": 1, "base_text": "none", "fit": "layers"}
SPLITS = []


def mean_of(family, folder):
    regraft.merge(family.parents, folder / "mean")
    return tiny.load(folder / "mean")


def kept(result):
    return [step.name for step in result.fit.steps if step.kept]


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("llamas"))


@pytest.fixture(scope="module")
def fitted(llamas, tmp_path_factory):
    """The folder and the result of a merge with all three steps, and with the base as a teacher."""
    out = tmp_path_factory.mktemp("fitted") / "out"
    with pytest.MonkeyPatch.context() as patch:
        SPLITS[:] = [watch_splits(patch)]
        return out, llamas.merge(out, base_text=llamas.texts[2], trials=4)


def test_each_parent_is_kept_and_so_is_the_base(llamas, fitted, tmp_path):
    (out, result), mean = fitted, mean_of(llamas, tmp_path)
    model, base = tiny.load(out), tiny.load(llamas.base)
    for after, before in zip(llamas.distances(model), llamas.distances(mean), strict=True):
        assert after < 0.5 * before
    assert distance(base, model, WORDS[2]) < 0.5 * distance(base, mean, WORDS[2])
    assert kept(result)[-2:] == ["layers", "full"]
    assert not result.warnings
    assert regraft.verify(out).ok


def test_the_table_agrees_with_stock_transformers(llamas, fitted, tmp_path):
    out, result = fitted
    rows = {
        tiny.load(out): result.fit.final.scores,
        mean_of(llamas, tmp_path): result.fit.steps[0].scores,
        tiny.load(llamas.base): result.fit.texts[2].scores,
    }
    for model, scores in rows.items():
        wanted = [stock_kl(tiny.load(llamas.parents[at]), model, SPLITS[0][at].held_out) for at in range(2)]
        assert [score.divergence for score in scores[:2]] == pytest.approx(wanted, rel=2e-3)
    assert [(text.passages, text.held_out) for text in result.fit.texts] == [(40, 10)] * 3


def test_the_summary_the_page_and_the_card_show_the_skills(llamas, fitted, tmp_path):
    out, result = fitted
    regraft.report(out, tmp_path / "page.html")
    page, figure = (tmp_path / "page.html").read_text(), f"{result.fit.steps[0].scores[0].divergence:.2f}"[:-1]
    assert all(part in page for part in ("KL divergence, held out", "plain", "distilled", figure, "<svg"))
    assert "before the fit" in (out / "README.md").read_text()
    actions = {entry["tensor"]: entry["action"] for entry in tiny.read_json(out / "regraft.json")["account"]}
    assert actions["model.layers.0.mlp.up_proj.weight"] == "fitted"
    assert actions["model.embed_tokens.weight"] == "merged"


def test_a_receipt_repeats_the_fit_unless_a_text_has_changed(llamas, out, tmp_path):
    texts = [shutil.copy(text, tmp_path) for text in llamas.texts[:2]]
    llamas.merge(out, text=texts, weights=[1, 3], seed=3, **QUICK)
    regraft.merge(out / "regraft.json", tmp_path / "again")
    tiny.assert_same_bits(out, tmp_path / "again")
    tiny.write_rows(Path(texts[1]), tiny.sentences(40))
    with pytest.raises(RegraftError, match=r"second\.jsonl has changed"):
        regraft.merge(out / "regraft.json", tmp_path / "third")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt2", {}),
        ("t5", {}),
        ("bert-classifier", {"num_labels": 5}),
        ("bert", {"class_name": "BertModel"}),
        ("mixtral", {}),
        ("gpt-oss", {}),
    ],
    ids=["transposed", "encoder-decoder", "classifier", "embedding", "experts", "experts with biases"],
)
def test_every_kind_of_model(name, settings, out, tmp_path):
    family = make_family(tmp_path, name, **settings)
    result = family.merge(out, **QUICK | {"fit": "full"})
    assert "layers" in kept(result)
    assert result.fit.measure == ("cosine" if "class_name" in settings else "kl")
    assert sum(family.distances(tiny.load(out))) < 0.4 * sum(family.distances(mean_of(family, tmp_path)))
    if name in ("mixtral", "gpt-oss"):
        mean, tensors = tiny.tensors_in(tmp_path / "mean"), tiny.tensors_in(out)
        assert any((tensors[key] - mean[key]).abs().max() > 1e-3 for key in tensors if ".experts." in key)


def test_it_is_never_worse_than_where_it_started(llamas, out, tmp_path, monkeypatch):
    """Both steps are made to do harm, and neither reaches the output."""
    monkeypatch.setattr(
        regression, "regress", lambda layer: ({name: layer.own(name).weight.flip(0) + 1 for name in layer.names}, None)
    )
    monkeypatch.setattr(
        distill, "train", lambda _, trainable, *more: [b.add_(9) for _, b in trainable.factors.values()]
    )
    result = llamas.merge(out, **QUICK | {"fit": "full"})
    assert [step.name for step in result.fit.steps] == ["plain", "recipe", "layers", "full"]
    assert kept(result) == ["plain"]
    tiny.assert_same_outputs(tiny.load(out), mean_of(llamas, tmp_path))


def test_the_held_out_text_is_never_fitted_to(llamas, out, monkeypatch):
    splits, trained = watch_splits(monkeypatch), set()
    walk, train = sequential.SideBySide, distill.train

    def walking(*arguments, **options):
        side_by_side = walk(*arguments, **options)
        trained.update(sequences(example for batch in side_by_side.shares for example in batch.examples))
        return side_by_side

    def training(model, trainable, steps, pace):
        trained.update(sequences(target.example for step in steps for targets, _ in step for target in targets))
        return train(model, trainable, steps, pace)

    monkeypatch.setattr(sequential, "SideBySide", walking)
    monkeypatch.setattr(distill, "train", training)
    llamas.merge(out, **QUICK | {"fit": "full"})
    judged = sequences(example for split in splits for example in split.held_out)
    assert (len(trained), len(judged), trained & judged) == (60, 20, set())


def test_weights_decide_a_conflict_and_the_loser_is_named(llamas, out):
    result = llamas.merge(out, text=[llamas.texts[0]] * 2, weights=[30, 1], **QUICK)
    first, second = (distance(tiny.load(parent), tiny.load(out), WORDS[0]) for parent in llamas.parents)
    assert first < 0.1 * second
    assert [text.verdict for text in result.fit.texts] == ["kept", "lost"]
    assert next(fit_facts(result.fit)) == ("skills", "second lost; first kept")
    assert dict(_summary(result))["merged"].startswith(f"{len(tiny.tensors_in(out))} tensors, by ")
    assert [f"lost the skill of {llamas.parents[1]}" in warning for warning in result.warnings] == [True]


def test_prompts_are_answered_by_each_parent_and_the_base_writes_its_own(llamas, out, tmp_path):
    texts = [
        tiny.write_rows(
            tmp_path / f"{at}.jsonl", [{"prompt": one} for one in tiny.sentences(12, words=words, length=8)]
        )
        for at, words in enumerate(WORDS[:2])
    ]
    options = [part for text in texts for part in ("--text", text)]
    shown = run("merge", *llamas.parents, "--base", llamas.base, *options, "--fit", "layers", "--trials", 1, "-o", out)
    assert all(part in shown.stdout for part in ("Exact answers, held out", "on its own text", "written", "report"))
    assert "Step 2 of 2: refitting the layers" in shown.stderr
    texts = tiny.read_json(out / "regraft.json")["result"]["fit"]["texts"]
    assert [text["scores"][at].get("exact") for at, text in enumerate(texts)] == [1, 1, None]


def test_a_recipe_has_its_texts_beside_its_models_and_a_parent_may_be_an_adapter(llamas, out, tmp_path):
    lora = tiny.save(tiny.with_lora(tiny.load(llamas.base), target_modules="all-linear"), tmp_path / "lora")
    shutil.copy(llamas.texts[0], tmp_path / "beside.jsonl")
    models = [
        {"model": str(llamas.base), "text": str(llamas.texts[2])},
        {"model": f"{llamas.base}+{lora}", "text": "beside.jsonl"},
        {"model": str(llamas.parents[1]), "text": str(llamas.texts[1])},
    ]
    recipe = {"merge_method": "ties", "base_model": str(llamas.base), "models": models}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"parameters": {"weight": 1, "density": 0.5}}))
    result = regraft.merge(tmp_path / "recipe.yaml", out, trials=1, fit="layers")
    assert [Path(text.source).name for text in result.fit.texts] == ["beside.jsonl", "second.jsonl", "base.jsonl"]
    parent = tiny.in_peft(tiny.load(llamas.base), lora).merge_and_unload()
    assert distance(parent, tiny.load(out), WORDS[0]) < distance(parent, tiny.load(llamas.base), WORDS[0])
    assert kept(result) == ["plain", "layers"]


def test_a_parent_whose_tokens_are_in_another_order_teaches_the_same(llamas, out, tmp_path):
    from support.merges import renumber

    other = Path(shutil.copytree(llamas.parents[1], tmp_path / "other"))
    renumber(other, lambda number: number if number < 4 else 67 - number)
    order, tables = [*range(4), *range(63, 3, -1)], ("model.embed_tokens.weight", "lm_head.weight")
    tiny.edit_tensors(other, lambda tensors: tensors | {name: tensors[name][order] for name in tables})
    llamas.merge(out, **QUICK)
    regraft.merge([llamas.parents[0], other], tmp_path / "moved", base=llamas.base, text=llamas.texts[:2], **QUICK)
    tiny.assert_same_bits(out, tmp_path / "moved")


def test_the_base_of_classifiers_is_no_teacher(out, tmp_path):
    family = make_family(tmp_path, "bert-classifier")
    base = tiny.save(tiny.tokenizer(), tiny.save(tiny.build("bert"), tmp_path / "masked"))
    result = family.merge(out, base=base, trials=1, fit="recipe")
    assert len(result.fit.texts) == 2
    assert any("cannot be a teacher" in note for note in result.notes)
    with pytest.raises(RegraftError, match="Leave out --base-text"):
        family.merge(tmp_path / "asked", base=base, base_text=family.texts[2])


def test_an_option_that_equals_its_default_is_obeyed_when_a_fit_is_repeated(llamas, out, tmp_path):
    llamas.merge(out, max_tokens=300, **QUICK)
    again = regraft.merge(out / "regraft.json", tmp_path / "again", fit="full", max_tokens=8000).fit
    assert (again.steps[-1].name, again.texts[0].passages) == ("full", 40)


def test_resume_goes_on_from_the_layer_that_it_stopped_at(llamas, out, tmp_path, monkeypatch):
    solved, refit = [], regression.regress

    def counting(*arguments):
        if len(solved) == stop_at:
            raise KeyboardInterrupt
        solved.append(arguments)
        return refit(*arguments)

    monkeypatch.setattr(regression, "regress", counting)
    stop_at = 5
    with pytest.raises(KeyboardInterrupt):
        llamas.merge(out, **QUICK)
    stop_at = None
    llamas.merge(out, resume=True, **QUICK)
    assert len(solved) == 8
    llamas.merge(tmp_path / "fresh", **QUICK)
    tiny.assert_same_bits(out, tmp_path / "fresh")


class TestRecipeSearch:
    def test_it_finds_the_weight_that_undoes_an_overshoot(self, llamas, out, tmp_path):
        """Nothing is refitted, so the recipe alone gives the output, in any tool that reads such recipes."""
        entry = {"model": llamas.parents[0], "parameters": {"weight": 3.0}, "text": llamas.texts[0]}
        recipe = {"merge_method": "task_arithmetic", "base_model": llamas.base, "models": [entry]}
        result = regraft.merge(recipe, out, fit="recipe", base_text="none", trials=12)
        (found,) = yaml.safe_load(result.recipe)["models"]
        assert found == {"model": str(llamas.parents[0]), "parameters": {"weight": pytest.approx(1, abs=0.05)}}
        regraft.merge(out / "mergekit_config.yml", tmp_path / "again")
        tiny.assert_same_bits(out, tmp_path / "again")

    def test_a_score_is_maximised_and_a_receipt_cannot_name_one(self, llamas, out, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        wanted = 0.8 * tiny.tensors_in(llamas.parents[0])[name := "model.layers.0.mlp.up_proj.weight"]
        torch.save(wanted + 0.2 * tiny.tensors_in(llamas.parents[1])[name], "wanted.pt")
        Path("judge.py").write_text(
            "import torch\ndef close(model, tokenizer):\n    assert tokenizer('w5').input_ids == [5]\n"
            f"    return -(model.get_parameter({name!r}).cpu() - torch.load('wanted.pt')).square().sum()"
        )
        assert "score" in run("merge", *llamas.parents, "--score", "judge.py:close", "--trials", 12, "-o", out).stdout
        first, second = yaml.safe_load((out / "mergekit_config.yml").read_text())["models"]
        assert second["parameters"]["weight"] / first["parameters"]["weight"] == pytest.approx(0.25, rel=0.1)
        with pytest.raises(RegraftError, match=r"Pass --score judge\.py:close"):
            regraft.merge(out / "regraft.json", tmp_path / "again")

    @pytest.mark.parametrize(
        ("score", "message"),
        [
            (lambda model: 1 / 0, "failed: ZeroDivisionError"),
            (lambda model: {"accuracy": 1}, "must return one finite number"),
            ("nowhere:score", "does not load"),
            ("score", "MODULE:FUNCTION"),
        ],
    )
    def test_a_bad_score(self, llamas, out, score, message):
        with pytest.raises(RegraftError, match=message):
            regraft.merge(llamas.parents, out, score=score)
        assert not out.exists()

    def test_every_method_that_it_offers_runs(self, llamas, out, monkeypatch):
        from regraft.merging.fit import merge

        losses, search = {}, merge.search_recipe

        def watching(start, loss, **options):
            def watched(recipe):
                losses[recipe["merge_method"]] = value = loss(recipe)
                if recipe["merge_method"] == "wudi":
                    raise KeyboardInterrupt
                return value

            return search(start, watched, **options)

        monkeypatch.setattr(merge, "search_recipe", watching)
        with pytest.raises(KeyboardInterrupt):
            llamas.merge(out, fit="recipe", base_text="none")
        assert list(losses) == ["task_arithmetic", "ties", "dare_ties", "tsv", "iso_c", "iso_cts", "wudi"]
        assert max(losses.values()) < 10

    def test_slices_gradients_and_limits(self):
        sources = [{"model": "a", "layer_range": [0, 2]}, {"model": "b", "layer_range": [0, 2]}]
        start = {"merge_method": "slerp", "base_model": "a", "slices": [{"sources": sources}]}
        start["parameters"] = {"t": [{"filter": "mlp", "value": [0.1, 0.5]}, {"value": 0.25}]}
        best, trials = search_recipe(start, lambda recipe: -recipe["parameters"]["t"][1]["value"], trials=20)
        assert best["parameters"] == {"t": [{"filter": "mlp", "value": [0.2, 1.0]}, {"value": 0.5}]}
        assert trials <= 20


class TestAdapterCombine:
    @pytest.mark.parametrize(("name", "task"), [("llama", None), ("gpt2", None), ("bert-classifier", "SEQ_CLS")])
    def test_one_adapter_keeps_both(self, name, task, out, tmp_path, monkeypatch):
        splits = watch_splits(monkeypatch)
        family = make_family(tmp_path, name)
        base = tiny.load(family.base)
        loras = [tiny.with_lora(base, seed=seed, target_modules="all-linear", task_type=task) for seed in (1, 2)]
        folders = [tiny.save(lora, tmp_path / f"lora{at}") for at, lora in enumerate(loras)]
        options = {"base": family.base, "text": family.texts[:2], "base_text": "none"}
        result = regraft.adapter_combine(folders, out, rank=6, **options)
        regraft.adapter_combine(folders, tmp_path / "mean", weights=[0.5, 0.5])

        def total(folder):
            model = tiny.in_peft(tiny.load(family.base), folder)
            return sum(distance(lora.get_base_model(), model, words) for lora, words in zip(loras, WORDS, strict=False))

        assert total(out) < 0.4 * total(tmp_path / "mean")
        wanted = stock_kl(loras[0], tiny.in_peft(tiny.load(family.base), out), splits[0].held_out)
        assert result.fit.final.scores[0].divergence == pytest.approx(wanted, rel=2e-3, abs=2e-7)
        assert {module.rank for module in result.modules} == {6}
        assert regraft.adapter_check(family.base, out).ok

    def test_a_fit_needs_the_base_and_the_texts(self, llamas, adapter, out):
        for options in ({"base": llamas.base}, {"text": llamas.texts[0]}):
            with pytest.raises(RegraftError, match="both --base and one --text"):
                regraft.adapter_combine([adapter], out, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": ["self"]}, "one --text for each model, and got 1 for 2"),
        ({"text": ["self"] * 3}, "got 3 for 2"),
        ({"text": None, "fit": "layers"}, "one --text for each model"),
        ({"fit": "most"}, "--fit must be recipe, layers or full"),
        ({"weights": [1, 0]}, "above 0"),
        ({"base": None, "base_text": "self"}, "there is no --base"),
        ({"text": ["self", "absent.jsonl"]}, "absent.jsonl is not a file"),
        ({"text": ["self", "few.jsonl"]}, "few.jsonl has 3 different examples. At least 8"),
        ({"text": ["short.jsonl", "self"]}, "short.jsonl is too short"),
        ({"memory": "600MB"}, "Run it with --memory"),
    ],
)
def test_refusals(llamas, out, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "few.jsonl", tiny.sentences(3) * 10)
    tiny.write_rows(tmp_path / "short.jsonl", tiny.sentences(10, length=3))
    with pytest.raises(RegraftError, match=message):
        llamas.merge(out, **options)
    assert not out.exists()


def test_a_merge_without_text_suggests_it(llamas, out):
    shown = run("merge", *llamas.parents, "--base", llamas.base, "--method", "task_arithmetic", "-o", out).stdout
    assert "--text FILE" in shown
    assert all(f"compare {parent}" in shown for parent in llamas.parents)
    assert json.loads((out / "regraft.json").read_text())["result"].get("fit") is None
