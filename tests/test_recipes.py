"""The recipe language."""

import contextlib
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import regraft
from regraft import RegraftError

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


def test_a_recipe_stays_text_in_the_card(folder, out):
    (folder / "fenced.yaml").write_text(TIES + "# ```\n# <script>\n")
    regraft.merge(folder / "fenced.yaml", out)
    assert "````yaml\n" in Path(out / "README.md").read_text()
