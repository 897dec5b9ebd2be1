"""One sound transplant, made without regraft, and each fault planted in a copy of it."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch

import regraft
from support import FROZEN, tiny, vocabs
from support.cli import run
from support.vocabs import EMBEDDING, HEAD, findings


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    (base, donor), sound = vocabs.pair(folder), folder / "sound"
    old, shared, new = vocabs.shared_and_new(base, donor)
    model, tokenizer = tiny.load(base), vocabs.donors()
    before = {name: model.get_parameter(name).detach().clone() for name in (EMBEDDING, HEAD)}
    model.resize_token_embeddings(len(tokenizer) + 4, mean_resizing=False)
    for name, rows in before.items():
        table = model.get_parameter(name).data
        table[:] = rows.mean(0) + 1e-3 * tiny.noise(*table.shape)
        table[shared] = rows[old]
    for config in (model.config, model.generation_config):
        config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
        config.pad_token_id = None
    tiny.save(tokenizer, tiny.save(model, sound))
    return SimpleNamespace(base=base, donor=donor, sound=sound, shared=shared, new=new, ids=tokenizer.get_vocab())


@pytest.fixture
def out(made, tmp_path):
    return shutil.copytree(made.sound, tmp_path / "out")


def audit(made, out, **options):
    return regraft.audit(made.base, made.donor, out, **options or {"weights_only": True})


def rows(name, which, change):
    """A fault in the rows that `which` picks."""

    def plant(made, out):
        def edit(tensors):
            tensors[name][which(made)] = change(tensors[name][which(made)])

        tiny.edit_tensors(out, edit)

    return plant


def tensors(change):
    return lambda made, out: tiny.edit_tensors(out, change)


def fields(file, **values):
    return lambda made, out: tiny.edit_json(out / file, **values)


def in_tokenizer(change):
    def plant(made, out):
        content = tiny.read_json(out / "tokenizer.json")
        change(content)
        (out / "tokenizer.json").write_text(json.dumps(content))

    return plant


def one(value):
    return lambda own: own.index_fill(-1, torch.tensor(3), value)


def stale_head(made, out):
    old = tiny.tensors_in(made.base)[HEAD]
    tiny.edit_tensors(out, lambda own: own | {HEAD: torch.cat([old, old])[: len(own[HEAD])].clone()})


def swap_tokens(content):
    ids = content["model"]["vocab"]
    ids["Ġtur"], ids["Ġtun"] = ids["Ġtun"], ids["Ġtur"]


def one_bit(own):
    own.view(torch.int32).view(-1)[5] ^= 1
    return own


def everything(made):
    return slice(None)


NORM = "model.norm.weight"
FAULTS = {
    "two rows swapped": (
        rows(EMBEDDING, lambda m: [m.ids["Ġkal"], m.ids["Ġkan"]], lambda own: own.flip(0)),
        f"{EMBEDDING}: 2 of 300 shared rows differ from the base's ('Ġkal', 'Ġkan')",
    ),
    "1% shuffled": (rows(HEAD, lambda m: m.shared[::100], lambda own: own.roll(1, 0)), f"{HEAD}: 3 of"),
    "one bit": (rows(HEAD, lambda m: m.shared[-1], one_bit), f"{HEAD}: 1 of"),
    "every row shifted": (rows(EMBEDDING, everything, lambda own: own.roll(1, 0)), "shared rows differ"),
    "all rows x 100": (rows(EMBEDDING, everything, lambda own: 100 * own), "shared rows differ"),
    "stale head": (stale_head, f"shared rows: {HEAD}"),
    "a NaN in a shared row": (rows(HEAD, lambda m: m.shared[9], one(torch.nan)), f"{HEAD}: 1 of"),
    "one NaN": (rows(HEAD, lambda m: m.ids["Ġtur"], one(torch.nan)), "1 new rows are not finite ('Ġtur')"),
    "an infinity in padding": (rows(HEAD, lambda m: -1, one(torch.inf)), "1 new rows are not finite (row"),
    "7 NaN rows": (rows(EMBEDDING, lambda m: m.new[:7], lambda own: torch.nan), "7 new rows are not finite"),
    "all new rows NaN": (rows(EMBEDDING, lambda m: m.new, lambda own: torch.nan), "84 new rows are not finite"),
    "70 zero rows": (rows(EMBEDDING, lambda m: m.new[:70], lambda own: 0), "70 new rows are zero"),
    "all new rows zero": (rows(HEAD, lambda m: m.new, lambda own: 0), "84 new rows are zero"),
    "new rows x 0.005": (rows(EMBEDDING, lambda m: m.new, lambda own: 0.005 * own), "84 new rows are nearly zero"),
    "new rows x 0.3": (rows(HEAD, lambda m: m.new, lambda own: 0.3 * own), "new rows are nearly zero"),
    "one faint row": (rows(HEAD, lambda m: m.ids["Ġtur"], lambda own: 0.01 * own), "1 new rows are nearly zero"),
    "a huge row": (rows(HEAD, lambda m: m.new[0], one(30.0)), "1 new rows have 100 times the usual norm"),
    "a head of the wrong shape": (tensors(lambda own: own | {HEAD: own[HEAD][:-9]}), f"shapes: {HEAD}: its shape"),
    "no embedding": (tensors(lambda own: own.pop(EMBEDDING)), f"{EMBEDDING}: it is missing"),
    "no head": (tensors(lambda own: own.pop(HEAD)), f"{HEAD}: it is missing"),
    "a bit in the body": (rows(NORM, everything, one_bit), f"differ from the base's ({NORM})"),
    "a NaN in the body": (rows(NORM, everything, one(torch.nan)), f"differ from the base's ({NORM})"),
    "a hole in the body": (tensors(lambda own: own.pop(NORM)), f"missing ({NORM})"),
    "a false tie": (fields("config.json", tie_word_embeddings=True), "stored with other values"),
    "too small a config": (fields("config.json", vocab_size=300), "vocab_size is 300, and the tokenizer needs"),
    "the wrong EOS": (fields("config.json", eos_token_id=2), "eos_token_id in config.json is 2 ('#'), not"),
    "a stale stop id": (fields("generation_config.json", eos_token_id=[2]), "in generation_config.json is 2"),
    "an id beyond all tokens": (fields("config.json", bos_token_id=9999), "9999, which is no token"),
    "two tokens swapped": (in_tokenizer(swap_tokens), "missing or have other ids ('Ġtun', 'Ġtur')"),
    "a stale BOS": (
        in_tokenizer(lambda own: own["post_processor"]["special_tokens"]["<|begin|>"].update(ids=[1])),
        "post-processor adds '<|begin|>' as id 1",
    ),
    "no decoder": (in_tokenizer(lambda own: own.update(decoder=None)), "its decoder is not the donor's"),
    "no last merge": (in_tokenizer(lambda own: own["model"]["merges"].pop()), "its list of merges is not"),
    "merges in another order": (in_tokenizer(lambda own: own["model"]["merges"].reverse()), "list of merges"),
    "a normalizer that no sample meets": (
        in_tokenizer(lambda own: own.update(normalizer={"type": "Replace", "pattern": {"String": "ᚠ"}, "content": ""})),
        "its normalizer is not",
    ),
    "a token that is matched after normalising": (
        in_tokenizer(lambda own: own["added_tokens"][-1].update(normalized=True)),
        "'<|reserved_0|>' is not an added token of the same kind",
    ),
    "a template that differs only for tools": (
        lambda made, out: (out / "chat_template.jinja").write_text(vocabs.TEMPLATE + "{% if tools %}!{% endif %}"),
        "its chat template is not",
    ),
    "no template": (lambda made, out: (out / "chat_template.jinja").unlink(), "cannot encode the chat template"),
    "no tokenizer": (lambda made, out: (out / "tokenizer.json").unlink(), "no tokenizer that loads"),
}
DOUBTS = {
    "idle rows at zero": (
        rows(HEAD, lambda m: [m.ids["<|reserved_0|>"], -1], lambda own: 0),
        "2 rows of reserved or padding tokens are zero",
    ),
    "an outlier": (rows(HEAD, lambda m: m.new[0], one(2.0)), "1 new rows are far from the usual norm"),
    "identical rows": (rows(HEAD, lambda m: m.new[:3], lambda own: own[0]), "3 new rows are identical"),
    "another activation": (fields("config.json", hidden_act="relu"), "config fields have changed (hidden_act)"),
}


def test_a_sound_output_without_a_receipt(made, tmp_path):
    result = audit(made, made.sound, text=vocabs.prose(tmp_path / "text"))
    assert {check.status for check in result.checks} == {"pass"}
    assert [size.shapes[HEAD] for size in result.sizes] == [(343, 32), (390, 24), (390, 32)]
    assert [size.tokens for size in result.sizes] == [343, 386, 386]
    assert result.scores.after.value == pytest.approx(result.scores.mean_rows.value, abs=0.01)
    # Enough to draw: here the new rows are all shorter than the shared.
    norms = result.norms[0]
    assert (norms.tensor, sum(norms.shared), sum(norms.new)) == (EMBEDDING, len(made.shared), 386 - len(made.shared))
    assert not any(shared and new for shared, new in zip(norms.shared, norms.new, strict=True))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_exits_with_1_and_its_cause(fault, made, out):
    plant, cause = FAULTS[fault]
    plant(made, out)
    printed = run("audit", made.base, made.donor, out, "--json", "--weights-only", status=1).stdout
    assert cause in findings(regraft.AuditResult.model_validate_json(printed))


@pytest.mark.parametrize("doubt", DOUBTS)
def test_a_doubt_warns(doubt, made, out):
    plant, cause = DOUBTS[doubt]
    plant(made, out)
    result = audit(made, out)
    assert result.ok
    assert cause in findings(result, "warn")


def test_another_dtype_passes_within_rounding_and_no_further(made, out):
    tiny.edit_tensors(out, lambda own: {name: tensor.bfloat16() for name, tensor in own.items()})
    assert audit(made, out).ok
    rows(HEAD, lambda m: m.shared[4], lambda own: 1.02 * own)(made, out)
    assert "1 of" in findings(audit(made, out))


def test_rows_that_look_sound_but_ruin_the_model(made, out, tmp_path):
    rows(HEAD, lambda m: m.new, lambda own: tiny.noise(*own.shape))(made, out)
    assert audit(made, out).ok
    result = audit(made, out, text=vocabs.prose(tmp_path / "text"))
    assert "worse than mean rows" in findings(result)


def test_new_tokens_that_take_too_much_probability_warn(made, out, tmp_path):
    rows(HEAD, lambda m: m.new, lambda own: tiny.noise(*own.shape))(made, out)
    text = tiny.write_rows(tmp_path / "text", [" kal kan ker kin" * 5, " mol mun mar" * 7])
    assert "and are 0% of the text" in findings(audit(made, out, text=text), "warn")


def test_a_class_that_rebuilds_the_rules_shows_the_first_ids_that_differ(made, tmp_path):
    """For this model type AutoTokenizer forces a class that composes accents, whatever the files say."""
    base, out = vocabs.model_with(vocabs.byte_level(), tmp_path / "qwen", "qwen2-tied"), tmp_path / "out"
    regraft.transplant(base, made.donor, out, method="ridge")
    shutil.copy(made.donor / "tokenizer_config.json", out)
    result = regraft.audit(base, made.donor, out, weights_only=True)
    assert re.search(r"from position \d+: ids \[.*\] for the donor's \[", findings(result))


def test_a_file_is_checked_even_where_the_class_rebuilds_its_rules(made, tmp_path):
    """Other runtimes read tokenizer.json as it is."""
    donor, out = shutil.copytree(made.donor, tmp_path / "donor"), tmp_path / "out"
    tiny.edit_json(donor / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", unk_token="<|end|>")
    regraft.transplant(made.base, donor, out, method="mean")
    in_tokenizer(lambda content: None)(made, out)
    assert regraft.audit(made.base, donor, out, weights_only=True).ok
    in_tokenizer(lambda content: content.update(decoder=None))(made, out)
    assert "the decoder in its tokenizer.json" in findings(regraft.audit(made.base, donor, out, weights_only=True))


def test_a_mapped_token_needs_its_receipt(made, tmp_path):
    (tmp_path / "map.json").write_text('{"Ġkal": " bal"}', encoding="utf-8")
    out = tmp_path / "mapped"
    regraft.transplant(made.base, made.donor, out, method="ridge", map=tmp_path / "map.json")
    assert audit(made, out).ok
    shutil.copy(FROZEN / "v1/transplant/regraft.json", out)
    assert audit(made, out).ok
    (out / "regraft.json").unlink()
    assert "('Ġkal')" in findings(audit(made, out))


def test_no_new_token_or_no_shared_one_warns(made, tmp_path):
    assert "no token that the base lacks" in findings(regraft.audit(*[made.base] * 3, weights_only=True), "warn")
    foreign = tiny.save(tiny.tokenizer(pad_token="w4", bos_token="w5", eos_token="w6"), tmp_path / "foreign")
    result = regraft.transplant(made.sound, foreign, tmp_path / "out", method="mean")
    assert "share no token" in findings(result, "warn")
