"""The recipe language."""

import contextlib
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import regraft
from regraft import RegraftError
from support import tiny

TIES = """\
merge_method: ties
base_model: base
models:
  - model: a
    parameters:
      weight: 0.5
      density: 0.5
  - model: b
    parameters: {weight: 0.5}
dtype: float32
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate(("base", "a", "b")):
        tiny.save(tiny.disturb(tiny.build(num_hidden_layers=5), seed=seed), folder / name)
    return folder


@pytest.fixture
def plan(folder, out):
    def of(text, **options):
        (folder / "recipe.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return regraft.merge(folder / "recipe.yaml", out, dry_run=True, **options)

    return of


def by_name(result):
    return {own.name: own for own in result.tensors}


def test_gradients_filters_and_precedence(plan):
    tensors = by_name(
        plan("""
merge_method: task_arithmetic
base_model: base
slices:
  - sources:
      - {model: base, layer_range: [0, 5]}
      - model: a
        layer_range: [0, 5]
        parameters:
          weight: [{filter: q_proj, value: [0, 1, 0]}, {filter: self_attn, value: 9}]
    parameters:
      weight: {filter: mlp, value: 7}
      normalize: [true, false]
  - sources:
      - {model: base, layer_range: [4, 5]}
      - {model: b, layer_range: [1, 2]}
parameters:
  weight: [2, 3]
  lambda: [{filter: layers.5., value: 1e-1}]
""")
    )

    def weight(name):
        return tensors[name].sources[0].parameters["weight"]

    assert [weight(f"model.layers.{at}.self_attn.q_proj.weight") for at in range(6)] == [0, 0.5, 1, 0.5, 0, 3]
    assert weight("model.layers.1.self_attn.k_proj.weight") == 9
    assert weight("model.layers.1.mlp.up_proj.weight") == 7
    assert weight("model.layers.1.input_layernorm.weight") == 2.25
    assert weight("model.embed_tokens.weight") == weight("lm_head.weight") == 2
    shared = [tensors[f"model.layers.{at}.mlp.up_proj.weight"].parameters for at in (3, 4, 5)]
    assert [(own["normalize"], own["lambda"]) for own in shared] == [(True, 1), (False, 1), (False, 0.1)]
    last = tensors["model.layers.5.mlp.up_proj.weight"]
    assert (last.sources[0].tensor, last.base.tensor) == tuple(f"model.layers.{at}.mlp.up_proj.weight" for at in (1, 4))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("density", "densty", "line 7: 'densty' is not a parameter. Did you mean density?"),
        ("dtype", "dtpye", "line 10: 'dtpye' is not a key of a recipe. Did you mean dtype?"),
        (
            "density: 0.5",
            "density: {filter: self_atn, value: 1}",
            "line 7: .*matches no tensor. Did you mean self_attn?",
        ),
        ("density: 0.5", "density: {filter: '*.mlp', value: 1}", "no wildcards"),
        ("density: 0.5", "weight: 1", "line 7: weight is given again"),
    ],
)
def test_what_mergekit_ignores_is_refused_unless_lenient(plan, old, new, message):
    with pytest.raises(RegraftError, match=message):
        plan(TIES.replace(old, new))
    assert len(plan(TIES.replace(old, new), lenient=True).warnings) == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ties", "tiess", "Did you mean ties?"),
        ("base_model: base\n", "", "ties needs a base"),
        ("model: b\n", "model: ./a\n", "listed twice"),
        ("{weight: 0.5}", "{}", "line 8: .*b has no weight"),
        ("weight: 0.5\n", "weight: 0,5\n", "decimals with a point"),
        ("float32", "int8", "dtype must be float32"),
        ("      weight", "\tweight", "line 6.*spaces, not tabs"),
        ("dtype: float32", "slices: []", "exactly one of"),
        ("dtype: float32", "chat_template: chatlm", "Did you mean chatml?"),
        ("dtype: float32", "chat_template: '{% if %}'", "not valid Jinja"),
        ("dtype: float32", "tokenizer_source: union", "has no tokenizer"),
        ("dtype: float32", "density: 0.5", "line 10: .*move it under `parameters`"),
        ("ties", "slerp", "exactly 1 model besides the base"),
    ],
)
def test_mistakes_are_named(plan, old, new, message):
    with pytest.raises(RegraftError, match=message):
        plan(TIES.replace(old, new))


@pytest.mark.parametrize(("layers", "message"), [("[2, 2]", "hold a layer"), ("[0, 6]", "has 5 layers")])
def test_a_range_must_hold_layers(plan, layers, message):
    with pytest.raises(RegraftError, match=message):
        plan(f"merge_method: passthrough\nslices: [{{sources: [{{model: a, layer_range: {layers}}}]}}]")


def test_another_methods_parameter_only_warns(plan):
    assert "t belongs to other methods" in plan(TIES + "parameters: {t: 0.5, int8_mask: true}").warnings[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows(plan, encoding):
    assert plan(("# café\n\n" + TIES).replace("\n", " \r\n").encode(encoding)).tensors == plan(TIES).tensors


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 5000, "nested over"),
        ("a0: &a0 [1]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30)), "aliases"),
        ("&a [*a]", "aliases"),
        ("#" * 400_000, "at most"),
        ("# caf\xe9".encode("cp1252"), "UTF-8"),
        ("", "keys and values"),
    ],
    ids=range(6),
)
def test_limits(plan, text, message):
    with pytest.raises(RegraftError, match=message):
        plan(text)


WORDS = "model models slices sources layer_range parameters weight filter value base_model tokenizer tokens source"
WORDS += " kind zero modules default path lora revision pad_to_multiple_of force chat_template dtype density"
KEYS = st.sampled_from(WORDS.split())
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 6) | st.floats() | st.sampled_from(["./a", "./b", "", "/ /"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(st.tuples(st.integers(0, 4), KEYS, ANYTHING), min_size=1, max_size=3))
def test_any_recipe_runs_or_is_refused(folder, changes):
    parameters = {"weight": 1}
    source = {"model": "./a", "layer_range": [0, 2], "parameters": parameters}
    part, tokenizer = {"sources": [source]}, {}
    recipe = {"merge_method": "linear", "slices": [part]}
    for place, key, value in changes:
        [recipe, part, source, parameters, tokenizer][place][key] = value
    with contextlib.chdir(folder):
        try:
            result = regraft.merge(recipe | ({"tokenizer": tokenizer} if tokenizer else {}), "out", dry_run=True)
        except RegraftError as error:
            assert str(error)
        else:
            assert result.tensors


def test_the_options_make_the_same_merge_as_the_recipe(folder, tmp_path):
    (folder / "slerp.yml").write_text("merge_method: slerp\nbase_model: a\nmodels: [{model: b}]\nparameters: {t: 0.7}")
    regraft.merge(folder / "slerp.yml", tmp_path / "one")
    regraft.merge([folder / "a", folder / "b"], tmp_path / "two", method="slerp", weights="0.3,0.7")
    torch.testing.assert_close(tiny.tensors_in(tmp_path / "one"), tiny.tensors_in(tmp_path / "two"))
    with pytest.raises(RegraftError, match="names its own models"):
        regraft.merge(folder / "slerp.yml", tmp_path / "three", weights="1")
    with pytest.raises(RegraftError, match="is one model"):
        regraft.merge(folder / "a", tmp_path / "three")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "slerp", "weights": "0.9,0.1", "parameters": ["t=0.7"]}, "both give slerp its t"),
        ({"weights": "0.9,0.1", "parameters": ["weight=1"]}, "both give linear its weight"),
        ({"method": "slerp", "weights": "1,-1"}, "sum to 0"),
        ({"method": "slerp", "parameters": ["t=0.1", "t=0.2"]}, "gives t twice"),
        ({"method": "karcher", "weights": "1,2"}, "takes no --weights"),
        ({"method": "karcher", "base": "elsewhere"}, "takes no base"),
    ],
)
def test_no_option_is_ignored(folder, out, options, message):
    with pytest.raises(RegraftError, match=message):
        regraft.merge([folder / "a", folder / "b"], out, **options)


def test_a_weight_for_the_base_is_named(plan):
    (warning,) = plan(TIES.replace("dtype: float32", "  - {model: base, parameters: {weight: 2}}")).warnings
    assert "is the base of ties" in warning


FIRST = "merge_method: dare_ties\nbase_model: base\nmodels: [{model: a}, {model: b}]\n"
FIRST += "parameters: {weight: 0.6, density: 0.5}\n"
SECOND = "merge_method: slerp\nbase_model: first\nmodels: [{model: b}]\nparameters: {t: 0.3}\n"
STAGES = f"{SECOND}---\nname: first\n{FIRST}"


class TestStages:
    @pytest.fixture
    def run(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        for seed, name in enumerate(("base", "a", "b")):
            tiny.save(tiny.disturb(tiny.build(), seed=seed).bfloat16(), tmp_path / name)

        def merged(text, name, **options):
            Path(f"{name}.yaml").write_text(text)
            regraft.merge(f"{name}.yaml", name, **options)
            return tmp_path / name

        return merged

    def test_they_give_the_bytes_of_one_merge_after_another(self, run, tmp_path):
        staged = run(STAGES + "dtype: bfloat16\n---\n", "staged")
        assert {path.name for path in tmp_path.iterdir()} == {"base", "a", "b", "staged", "staged.yaml"}
        assert regraft.verify(staged).ok
        run(FIRST, "first")
        tiny.assert_same_bits(staged, run(SECOND, "second"))
        regraft.merge(staged / "regraft.json", tmp_path / "again")
        tiny.assert_same_bits(staged, tmp_path / "again")

    def test_a_stage_without_a_dtype_is_not_rounded(self, run):
        run(FIRST, "first", dtype="fp32")
        staged = run(STAGES, "staged")
        tiny.assert_same_bits(staged, run(SECOND, "second", dtype="bf16"))
        assert tiny.read_json(staged / "config.json")["dtype"] == "bfloat16"

    def test_a_stage_takes_an_adapter_and_may_drop_layers(self, run, tmp_path):
        tiny.save(tiny.with_lora(tiny.build(num_hidden_layers=1), target_modules=["q_proj"]), tmp_path / "lora")
        cut = "merge_method: passthrough\nslices: [{sources: [{model: a, layer_range: [1, 2]}]}]\ndtype: bfloat16\n"
        staged = run(f"name: cut\n{cut}---\nmerge_method: passthrough\nmodels: [{{model: cut+lora}}]", "staged")
        regraft.apply(run(cut, "cut"), "lora", "applied")
        tiny.assert_same_bits(staged, tmp_path / "applied")

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            (STAGES.replace("base_model: first", "base_model: frist"), "line 2: frist is neither.*Did you mean first"),
            ("name: last\n" + STAGES.replace("base_model: base", "base_model: last"), r"line \d: .*cycle.*last needs"),
            (STAGES.replace("name: first\n", ""), "line 6: Only the output's stage"),
            (f"{STAGES}---\nname: first\n{FIRST}", "line 12: Another stage is called first"),
            (f"name: one\n{FIRST}---\nname: two\n{FIRST}", "could be the output"),
        ],
        ids=range(5),
    )
    def test_mistakes_are_named(self, plan, text, message):
        with pytest.raises(RegraftError, match=message):
            plan(text)

    def test_an_unused_stage_is_named(self, plan):
        assert "does not use the stage spare" in plan(f"{STAGES}---\nname: spare\n{FIRST}").warnings[0]

    def test_a_recipe_is_a_model(self, run, tmp_path):
        written = run(FIRST, "first")
        assert regraft.diff(written, "first.yaml").counts.keys() == {"equal"}
        regraft.merge(["first.yaml", "a"], "lazy")
        regraft.merge([written, "a"], "eager")
        tiny.assert_same_bits(tmp_path / "lazy", tmp_path / "eager")
        roles = [entry["role"] for entry in tiny.read_json(tmp_path / "lazy/regraft.json")["inputs"]]
        assert roles == ["model", *["model parent"] * 3, "model"]

    def test_a_recipe_that_names_itself_is_refused(self, run):
        with pytest.raises(RegraftError, match="names itself"):
            run(FIRST.replace("model: a", "model: loop.yaml"), "loop")


def test_bare_weights_files(tmp_path, out):
    first, second = ({"unet.w": tiny.noise(4, 4) + number, "steps": torch.tensor(7)} for number in (0, 1))
    save_file(first, tmp_path / "a.safetensors")
    torch.save(second, tmp_path / "b.pt")
    (tmp_path / "r.yaml").write_text(
        "merge_method: linear\nmodels: [{model: a.safetensors}, {model: b.pt}]\nparameters: {weight: 1}"
    )
    regraft.merge(tmp_path / "r.yaml", out)
    torch.testing.assert_close(tiny.tensors_in(out), {"unet.w": first["unet.w"] + 0.5, "steps": first["steps"]})


def test_a_recipe_stays_text_in_the_card(folder, out):
    (folder / "fenced.yaml").write_text(TIES + "chat_template: '{{ messages }} ``` <script>'\n")
    regraft.merge(folder / "fenced.yaml", out)
    assert "````yaml\n" in Path(out / "README.md").read_text()


def test_a_setting_of_another_method_is_refused(base, tuned, out):
    with pytest.raises(RegraftError, match=r"linear has no density\. .* --method that has: .*ties"):
        regraft.merge([base, tuned], out, parameters={"density": 0.5})


def test_a_lone_model_with_an_adapter_is_no_recipe(base, adapter, out):
    regraft.merge(f"{base}+{adapter}", out)
    tiny.assert_same_outputs(tiny.load(out), tiny.in_peft(tiny.load(base), adapter))
