import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

import regraft
from regraft import RegraftError
from regraft.vocab import new_rows
from support import deciding, tiny, vocabs
from support.cli import named_size, run
from support.vocabs import EMBEDDING, HEAD, findings, ids_in, model_with, shared_and_new


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return vocabs.pair(tmp_path_factory.mktemp("pair"))


@pytest.fixture
def base(originals, tmp_path):
    return shutil.copytree(originals[0], tmp_path / "base")


@pytest.fixture
def donor(originals, tmp_path):
    return shutil.copytree(originals[1], tmp_path / "donor")


@pytest.fixture
def small_jobs(monkeypatch):
    """So that a tiny vocabulary takes several jobs, and each job several batches."""
    monkeypatch.setattr(new_rows, "_TOKENS_PER_JOB", 16)
    monkeypatch.setattr(new_rows, "_SCRATCH", 20_000)
    monkeypatch.setattr(new_rows, "_ROWS_PER_PRODUCT", 50)


def rows_by_token(folder, name=EMBEDDING):
    table = tiny.tensors_in(folder)[name]
    return {token: table[index] for token, index in ids_in(folder).items()}


def assert_copied(base, out, sources, name=EMBEDDING):
    old, new = rows_by_token(base, name), rows_by_token(out, name)
    assert [token for token, source in sources.items() if not new[token].equal(old[source])] == []


# Matching


def test_shared_rows_and_the_body_are_copied_and_stock_transformers_agrees(base, donor, out):
    result = regraft.transplant(base, donor, out, method="ridge")
    old, new, _ = shared_and_new(base, donor)
    assert (result.shared, result.padding) == (len(old) + 2, 4)
    assert result.by_role == {"<|begin|>": "<s>", "<|end|>": "</s>"}
    before, after = tiny.load(base), tiny.load(out)
    assert after.config.vocab_size == tiny.read_json(donor / "config.json")["vocab_size"]
    assert after(torch.tensor([new[:60]])).logits[..., new].allclose(before(torch.tensor([old[:60]])).logits[..., old])
    for name in (EMBEDDING, HEAD):
        assert tiny.tensors_in(out)[name][new].equal(tiny.tensors_in(base)[name][old])
        assert_copied(base, out, result.by_role, name)
    assert (result.scores, result.warnings) == (None, [])
    assert regraft.verify(out, [base, donor]).inputs == {str(base): "base", str(donor): "donor"}


def test_byte_level_and_sentencepiece_pair_by_bytes(tmp_path, out):
    base = model_with(vocabs.byte_level(), tmp_path / "base")
    spec = tiny.read_json(base / "tokenizer.json")
    spec["model"]["vocab"]["Ã©"] = spec["model"]["vocab"].pop("Ġbal")
    spec["model"]["merges"] = [["Ã", "©"] if pair == ["Ġba", "l"] else pair for pair in spec["model"]["merges"]]
    (base / "tokenizer.json").write_text(json.dumps(spec))
    donor = model_with(vocabs.sentencepiece(), tmp_path / "donor")
    regraft.transplant(base, donor, out, method="ridge")
    pairs = {"▁k": "Ġk", "é": "Ã©", "<0xE9>": "é", "<0x0A>": "Ċ", "▁": "Ġ", "a": "a", "</s>": "</s>"}
    assert_copied(base, out, pairs)
    # With the row of `a`, its second spelling would take half of its probability.
    assert not rows_by_token(out, HEAD)["<0x61>"].equal(rows_by_token(base, HEAD)["a"])
    regraft.transplant(donor, base, tmp_path / "back", method="subword")
    assert_copied(donor, tmp_path / "back", {old: new for new, old in pairs.items()})


def test_wordpiece(base, tmp_path, out):
    regraft.transplant(base, tiny.save(vocabs.wordpiece(), tmp_path / "pieces"), out, method="subword")
    assert_copied(base, out, {"kal": "Ġkal", "##s": "s", ",": ",", "[CLS]": "<s>", "[SEP]": "</s>", "[PAD]": "<pad>"})


def test_any_other_tokenizer_goes_by_text(tmp_path, out):
    base = model_with(tiny.tokenizer(40), tmp_path / "base")
    result = regraft.transplant(base, tiny.save(tiny.tokenizer(50), tmp_path / "words"), out, method="mean")
    assert (result.shared, result.new, result.warnings) == (40, 10, [])
    old, new = (tiny.tensors_in(folder)[EMBEDDING] for folder in (base, out))
    torch.testing.assert_close(new, torch.cat([old, old.mean(0).expand(10, -1)]))


# New rows


def by_the_formula(method, donor, base, new, k):
    x, y, z = donor - donor.mean(0), base - base.mean(0), new - donor.mean(0)
    units = x / np.linalg.norm(x, axis=1, keepdims=True)
    cosines = units @ z / np.linalg.norm(z)
    near = np.argsort(-cosines)[:k]
    if method == "nearest":
        return np.average(base[near], axis=0, weights=cosines[near])
    gram = x.T @ x
    mapping = np.linalg.solve(gram + 0.001 * gram.diagonal().mean() * np.eye(len(gram)), x.T @ y)
    weights = np.linalg.solve(units[near] @ units[near].T + 0.1 * np.eye(k), cosines[near])
    return base.mean(0) + z @ mapping + weights @ (y - x @ mapping)[near]


@pytest.mark.parametrize("method", ["ridge", "nearest"])
def test_new_rows_follow_the_formula_with_the_head_learning_from_the_head(method, base, donor, out, small_jobs):
    regraft.transplant(base, donor, out, method=method, k=6)
    old, shared, new = shared_and_new(base, donor)
    for name in (EMBEDDING, HEAD):
        ours, theirs, found = (tiny.tensors_in(folder)[name].double().numpy() for folder in (base, donor, out))
        wanted = [by_the_formula(method, theirs[shared], ours[old], theirs[index], 6) for index in new]
        np.testing.assert_allclose(found[new], wanted, atol=1e-5)


@pytest.mark.parametrize("method", ["omp", "ridge"])
def test_k_above_the_width_recovers_an_affine_map_and_no_row_explodes(method, base, donor, out):
    old, shared, new = shared_and_new(base, donor)
    image = tiny.tensors_in(donor)[EMBEDDING] @ tiny.noise(24, 32) / 5 + 0.3

    def plant(tensors):
        tensors[EMBEDDING][old] = image[shared]

    tiny.edit_tensors(base, plant)
    result = regraft.transplant(base, donor, out, method=method, k=5000)
    torch.testing.assert_close(tiny.tensors_in(out)[EMBEDDING][new], image[new], atol=1e-3, rtol=0)
    assert result.residual < 1e-3 if method == "omp" else result.residual is None


def test_zero_and_untrained_rows_are_listed_and_never_anchors(base, donor, tmp_path):
    """The donor's rows for them are then free to be anything."""
    never = ["õ", "ö", "÷", "ø"]  # Bytes that UTF-8 does not use.
    old, new = ids_in(base), ids_in(donor)

    def neglect(tensors):
        tensors[EMBEDDING][old["Ġkal"]] = 0
        idle = [index for token, index in old.items() if token in "ÀÁõö÷øùúûüýþÿ" or token == "Ġkan"]
        tensors[HEAD][idle] = 0.05 + 1e-4 * tiny.noise(len(idle), 32)

    def mislead(tensors):
        tensors[HEAD][[new["Ġkal"], new["Ġkan"]]] = tensors[HEAD][new["Ġtur"]].clone()

    tiny.edit_tensors(base, neglect)
    result = regraft.transplant(base, donor, tmp_path / "first", method="nearest")
    assert {"Ġkal", "Ġkan", *never} <= set(result.untrained)
    assert result.anchors == result.shared - len(result.by_role) - 15
    assert_copied(base, tmp_path / "first", {"Ġkal": "Ġkal"})
    tiny.edit_tensors(donor, mislead)
    regraft.transplant(base, donor, tmp_path / "second", method="nearest")
    tiny.assert_same_bits(tmp_path / "first", tmp_path / "second")


def test_a_tokenizer_alone_gets_its_pieces_mean(base, tmp_path, out):
    alone = tiny.save(vocabs.donors(), tmp_path / "alone")
    with pytest.raises(RegraftError, match="needs the donor's embedding"):
        regraft.transplant(base, alone, out, method="ridge")
    assert regraft.transplant(base, alone / "tokenizer.json", out, dry_run=True).method == "subword"
    assert not out.exists()
    regraft.transplant(base, alone, out, method="subword")
    old = rows_by_token(base)
    torch.testing.assert_close(rows_by_token(out)["Ġtur"], sum(old[piece] for piece in "Ġtur") / 4)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("map.json", '\ufeff{"<|turn|>": "\\n", " tur": " kal bal"}'),
        ("map.yaml", '# markers\r\n<|turn|>: "\\n"\r\nĠtur: " kal bal"\r\n'),
    ],
)
def test_a_map_builds_tokens_from_text_and_the_audit_accepts_them(name, content, base, donor, tmp_path, out):
    (tmp_path / name).write_text(content, encoding="utf-8")
    regraft.transplant(base, donor, out, method="ridge", map=tmp_path / name)
    assert_copied(base, out, {"<|turn|>": "Ċ"})
    old = rows_by_token(base)
    torch.testing.assert_close(rows_by_token(out)["Ġtur"], (old["Ġkal"] + old["Ġbal"]) / 2)
    assert regraft.audit(base, donor, out, weights_only=True).ok


def test_added_tokens(base, tmp_path, out):
    (tmp_path / "new.txt").write_text("\ufeffkalbal \r\n\r\n<tool>\r\n</s>\r\nkalbal\r\n", encoding="utf-8")
    result = regraft.transplant(base, output=out, add_tokens=tmp_path / "new.txt", text=vocabs.prose(tmp_path / "text"))
    old = ids_in(base)
    assert ids_in(out) == old | {"kalbal": len(old), "<tool>": len(old) + 1}
    assert "has '</s>' already" in result.notes[0]
    assert_copied(base, out, {token: token for token in old})
    torch.testing.assert_close(rows_by_token(out)["kalbal"], sum(map(rows_by_token(base).get, "kalbal")) / 6)
    assert tf.AutoTokenizer.from_pretrained(out).tokenize("a<tool> kal") == ["a", "<tool>", "Ġkal"]
    assert tiny.load(out).config.vocab_size == len(old) + 2
    assert regraft.audit(base, out, out, weights_only=True).ok


# What comes along


@pytest.mark.parametrize("family", ["qwen2-tied", "gpt2", "gpt-neox", "gemma3", "mixtral", "bert", "t5", "bart"])
def test_families_load_keep_their_ties_and_encode_like_the_donor(family, donor, tmp_path, out):
    """AutoTokenizer forces its own class on some of these, which would rebuild the donor's rules."""
    base = model_with(vocabs.byte_level(), tmp_path / "base", family)
    regraft.transplant(base, donor, out, method="ridge", force=family in ("t5", "bart"))
    assert tiny.tensors_in(out).keys() == tiny.tensors_in(base).keys()
    before, after = tiny.load(base), tiny.load(out)

    def is_tied(model):
        return model.get_input_embeddings().weight is model.get_output_embeddings().weight

    assert is_tied(after) == is_tied(before)
    text = "kal tur 12345 e\u0301 <|turn|>\n\n"
    assert tf.AutoTokenizer.from_pretrained(out).encode(text) == vocabs.donors().encode(text)
    assert not findings(regraft.audit(base, donor, out, weights_only=True))


PER_LAYER = {"vocab_size_per_layer_input": len(vocabs.byte_level()), "hidden_size_per_layer_input": 4}
PER_LAYER |= {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0], "laurel_rank": 2}


@pytest.mark.parametrize(
    ("class_name", "settings", "table"),
    [
        ("Gemma3nForCausalLM", PER_LAYER, "model.embed_tokens_per_layer.weight"),
        ("PhiForCausalLM", {}, "lm_head.bias"),
    ],
)
def test_other_token_tables_are_remapped(class_name, settings, table, donor, tmp_path, out):
    base = model_with(vocabs.byte_level(), tmp_path / "base", class_name=class_name, **settings)
    assert table in regraft.transplant(base, donor, out, method="ridge").tables
    old, shared, new = shared_and_new(base, donor)
    found = tiny.load(out).get_parameter(table)
    assert found[shared].equal(tiny.tensors_in(base)[table][old])
    assert len(found[new].unique(dim=0)) == len(new)


def test_stored_ids_and_the_template(base, donor, out):
    old, new = ids_in(base), ids_in(donor)
    settings = {"eos_token_id": [old["</s>"], old["Ċ"]], "suppress_tokens": [old["Ġkal"], old["Ġbal"]], "top_k": 7}
    tiny.edit_json(base / "generation_config.json", **settings, do_sample=True)
    tiny.edit_json(donor / "generation_config.json", eos_token_id=[new["<|end|>"], new["<|turn|>"]])
    result = regraft.transplant(base, donor, out, method="ridge")
    model = tiny.load(out)
    assert (model.config.bos_token_id, model.config.eos_token_id) == (new["<|begin|>"], new["<|end|>"])
    assert model.config.pad_token_id is None
    assert model.generation_config.eos_token_id == [new["<|end|>"], new["Ċ"], new["<|turn|>"]]
    assert (model.generation_config.suppress_tokens, model.generation_config.top_k) == ([new["Ġkal"]], 7)
    assert "'Ġbal', is gone" in " ".join(result.warnings)
    assert tf.AutoTokenizer.from_pretrained(out).chat_template == vocabs.TEMPLATE


@pytest.mark.parametrize(("template", "is_kept"), [("{{ messages[0].content }}", True), ("<pad>{{ messages }}", False)])
def test_the_base_template_stays_if_its_markers_do(template, is_kept, base, donor, out):
    (donor / "chat_template.jinja").unlink()
    (base / "chat_template.jinja").write_text(template)
    result = regraft.transplant(base, donor, out, method="mean")
    assert tf.AutoTokenizer.from_pretrained(out).chat_template == (template if is_kept else None)
    assert ("has no chat template" in " ".join(result.warnings)) != is_kept


def test_a_placeholder_that_the_model_needs_is_not_lost(base, donor, tmp_path, out):
    tiny.edit_json(base / "config.json", image_token_id=ids_in(base)["Ġbal"])
    with pytest.raises(RegraftError, match="Its image token is 'Ġbal'"):
        regraft.transplant(base, donor, out, method="mean")
    (tmp_path / "map.json").write_text('{"<|reserved_0|>": " bal"}')
    regraft.transplant(base, donor, out, method="mean", map=tmp_path / "map.json")
    assert tiny.read_json(out / "config.json")["image_token_id"] == ids_in(donor)["<|reserved_0|>"]


@pytest.mark.parametrize("has_settings", [True, False])
def test_generation_stops_at_every_stop_token_of_the_donor(has_settings, base, tmp_path, out):
    tokenizer = vocabs.donors()
    tokenizer.add_tokens(["<end_of_turn>"])
    donor, ids = model_with(tokenizer, tmp_path / "chat"), tokenizer.get_vocab()
    stops = [ids["<|end|>"], ids["<end_of_turn>"], ids["Ċ"]]
    tiny.edit_json(donor / "generation_config.json", eos_token_id=stops)
    if not has_settings:
        (base / "generation_config.json").unlink()
    regraft.transplant(base, donor, out, method="mean")
    settings = tiny.load(out).generation_config
    assert (settings.eos_token_id, settings.bos_token_id) == (stops, ids["<|begin|>"])
    tiny.edit_json(out / "generation_config.json", eos_token_id=stops[0])
    assert "where the donor's did ('Ċ', '<end" in findings(regraft.audit(base, donor, out, weights_only=True), "warn")


def test_a_default_left_in_the_donors_config_is_no_stop_token(base, donor, out):
    tiny.edit_json(donor / "generation_config.json", eos_token_id=2)
    regraft.transplant(base, donor, out, method="mean")
    assert tiny.load(out).generation_config.eos_token_id == ids_in(donor)["<|end|>"]


def padded_at(index):
    """The base's tokens, with the pad token at this id."""
    special = ["<s>", "</s>", "<a>", "<b>"]
    return vocabs.byte_level(first=[*special[:index], "<pad>", *special[index:]])


@pytest.mark.parametrize("class_name", ["RobertaForMaskedLM", "XLMRobertaModel", "EsmModel"])
@pytest.mark.parametrize(("old", "new"), [(1, 4), (3, 0)])
def test_positions_that_are_counted_from_the_pad_id_move_with_it(class_name, old, new, tmp_path, out):
    base = model_with(padded_at(old), tmp_path / "base", "bert", class_name=class_name)
    donor = tiny.save(padded_at(new), tmp_path / "donor")
    assert regraft.transplant(base, donor, out, method="mean").tables[-1].endswith("embeddings.weight")

    def states(folder):
        longest = tiny.load(base).config.max_position_embeddings - old - 1
        texts, tokenizer = ["kal bal " * 99, "kan"], tf.AutoTokenizer.from_pretrained(folder)
        batch = tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        return tiny.load(folder)(**batch, output_hidden_states=True).hidden_states[-1]

    assert states(out).equal(states(base))
    assert "moved with pad_token_id" in findings(regraft.audit(base, donor, out, weights_only=True), "pass")
    (name,) = (name for name in tiny.tensors_in(out) if "position_embeddings" in name)
    tiny.edit_tensors(out, lambda tensors: tensors | {name: tensors[name].roll(old - new, 0)})
    assert "its rows did not follow" in findings(regraft.audit(base, donor, out, weights_only=True))


def test_positions_that_cannot_move_are_refused_unless_forced(tmp_path, out):
    """MPNet counts from id 1, whatever its config says."""
    base = model_with(padded_at(1), tmp_path / "base", "bert", class_name="MPNetModel")
    donor = tiny.save(padded_at(4), tmp_path / "donor")
    with pytest.raises(RegraftError, match=r"was 1 and is now 4, and its class cannot make up for that.*--force"):
        regraft.transplant(base, donor, out, method="mean")
    assert "cannot make up" in " ".join(regraft.transplant(base, donor, out, method="mean", force=True).warnings)


def test_a_model_that_counts_positions_from_its_pad_token_keeps_one(donor, tmp_path, out):
    base = model_with(vocabs.byte_level(), tmp_path / "roberta", "bert", class_name="RobertaForMaskedLM")
    with pytest.raises(RegraftError, match="Its pad token is '<pad>'"):
        regraft.transplant(base, donor, out, method="mean")
    spare = next(token for token, index in ids_in(donor).items() if index == 5)
    (tmp_path / "map.json").write_text(json.dumps({spare: "<pad>"}))
    regraft.transplant(base, donor, out, method="mean", map=tmp_path / "map.json")
    assert tiny.load(out).config.pad_token_id == 5
    assert regraft.audit(base, donor, out, weights_only=True).ok


def test_components_come_along_and_an_adapter_is_accounted_for(base, donor, tmp_path, out):
    (base / "2_Dense").mkdir()
    (base / "2_Dense/config.json").write_text('{"in_features": 32}')
    save_file({"linear.weight": tiny.noise(8, 32)}, base / "2_Dense/model.safetensors")
    save_file({"lm_head.weight": (draft := tiny.noise(len(ids_in(base)), 5))}, base / "draft.safetensors")
    adapter = tiny.save(tiny.with_lora(tiny.load(base), target_modules=["q_proj"]), tmp_path / "adapter")
    regraft.transplant(f"{base}+{adapter}", donor, out, method="ridge")
    assert (out / "2_Dense/config.json").read_bytes() == (base / "2_Dense/config.json").read_bytes()
    tiny.assert_same_bits(out / "2_Dense", base / "2_Dense")
    old, shared, _ = shared_and_new(base, donor)
    assert load_file(out / "draft.safetensors")["lm_head.weight"][shared].equal(draft[old])
    assert regraft.verify(out, [base, adapter, donor]).faults == []


def test_the_config_of_a_component_follows_its_table(base, donor, out):
    (folder := base / "2_Dense").mkdir()
    (folder / "config.json").write_text(f'{{"in_features": 5, "out_features": {len(ids_in(base))}}}')
    save_file({"linear.weight": tiny.noise(len(ids_in(base)), 5)}, folder / "model.safetensors")
    assert regraft.transplant(base, donor, out, method="ridge").warnings == []
    rows = tiny.load(out).config.vocab_size
    assert load_file(out / "2_Dense/model.safetensors")["linear.weight"].shape == (rows, 5)
    assert tiny.read_json(out / "2_Dense/config.json") == {"in_features": 5, "out_features": rows}


@pytest.mark.filterwarnings("ignore:.*this checkpoint ships")
def test_a_decision_model_keeps_its_folders_and_laya_gives_the_same_logits(tmp_path, out):
    base, roles = deciding.decision_model(tmp_path / "base"), {"cls_token": "<s>", "sep_token": "</s>"}
    with pytest.raises(RegraftError, match="needs a mask token"):
        regraft.transplant(base, tiny.save(tiny.tokenizer(80, **roles), tmp_path / "bare"), out, method="mean")
    donor = tiny.save(tiny.tokenizer(80, **roles, mask_token="w4"), tmp_path / "donor")
    result = regraft.transplant(base, donor, out, method="mean", shard_size="1KB")
    assert (result.new, result.tables) == (16, ["encoder.embeddings.tok_embeddings.weight"])
    assert "regraft calibrate" in " ".join(result.warnings)
    assert tiny.snapshot(out).keys() - {Path("regraft.json")} == tiny.snapshot(base).keys()
    assert ids_in(out / "tokenizer") == ids_in(donor)
    np.testing.assert_equal(*(deciding.raw_logits(folder, deciding.STATES[:2]) for folder in (base, out)))
    assert regraft.audit(base, donor, out, weights_only=True).ok
    assert regraft.transplant(out, base, tmp_path / "back", method="ridge").shared == 64
    tiny.assert_same_bits(tmp_path / "back", base)


def test_a_tokenizer_file_under_any_name_but_no_other_file(base, donor, tmp_path, out):
    alone = shutil.copy(donor / "tokenizer.json", tmp_path / "mine.json")
    with pytest.raises(RegraftError, match=r"It would never stop: it ends with '</s>'.*--map"):
        regraft.transplant(base, alone, out, method="mean")
    (tmp_path / "map.json").write_text('{"<|end|>": "</s>"}')
    regraft.transplant(base, alone, out, method="mean", map=tmp_path / "map.json")
    assert ids_in(out) == ids_in(donor)
    assert tiny.load(out).generation_config.eos_token_id == ids_in(donor)["<|end|>"]
    (donor / "tokens.txt").write_text("kalbal")
    with pytest.raises(RegraftError, match="needs --add-tokens"):
        regraft.transplant(base, donor / "tokens.txt", tmp_path / "other")


def test_the_number_of_rows_and_the_dtype(base, donor, out):
    needed = len(ids_in(donor))
    regraft.transplant(base, donor, out, method="ridge", vocab_size=512, dtype="bf16", shard_size="40KB")
    head = tiny.load(out, dtype="auto").lm_head.weight
    assert (head.shape, head.dtype) == ((512, 32), torch.bfloat16)
    assert regraft.audit(base, donor, out, weights_only=True).ok
    tiny.edit_json(donor / "config.json", vocab_size=needed - 3)
    result = regraft.transplant(base, donor, out, method="mean", dry_run=True, overwrite=True)
    assert result.sizes[-1].vocab_size == needed


def test_verify_knows_the_donor_from_the_base(base, donor, out):
    regraft.transplant(base, donor, out, method="ridge")
    assert regraft.verify(out, [donor, base]).inputs == {str(donor): "donor", str(base): "base"}


def test_of_a_hub_donor_only_the_tables_are_fetched(hub, base, donor, out):
    tiny.save(vocabs.donors(), tiny.save(tiny.load(donor), hub.remote, max_shard_size="20KB"))
    places = tiny.read_json(hub.remote / "model.safetensors.index.json")["weight_map"]

    def shards():
        return {name for name in hub.downloaded if name.endswith(".safetensors")}

    regraft.transplant(base, "org/name", out, method="subword")
    assert not shards()
    assert regraft.transplant(base, "org/name", out, method="ridge", overwrite=True).anchors
    assert shards() == {places[EMBEDDING], places[HEAD]} < set(places.values())


# Measuring and refusing


def test_auto_measures_what_stock_transformers_does(base, donor, tmp_path, out):
    text = vocabs.prose(tmp_path / "text.jsonl")
    passages = [json.loads(line)["text"] for line in text.read_text().splitlines()]

    @torch.no_grad()
    def bits_per_byte(folder):
        model, tokenizer, nats = tiny.load(folder), tf.AutoTokenizer.from_pretrained(folder), 0
        for passage in passages:
            ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(passage, add_special_tokens=False)]])
            nats += float(model(ids, labels=ids).loss) * (ids.shape[1] - 1)
        return pytest.approx(nats / np.log(2) / len("".join(passages)), rel=1e-5)

    result = regraft.transplant(base, donor, out, text=text, force=True)
    regraft.transplant(base, donor, tmp_path / "mean", method="mean")
    assert (result.method, result.k) == ("ridge", 64)
    assert result.scores.before.value == bits_per_byte(base)
    assert result.scores.after.value == bits_per_byte(out)
    assert result.scores.mean_rows.value == bits_per_byte(tmp_path / "mean")


def scale_new_rows(base, donor, factor):
    def scale(tensors):
        tensors[HEAD][shared_and_new(base, donor)[2]] *= factor

    tiny.edit_tensors(donor, scale)


def test_worse_than_mean_rows_is_refused_unless_forced(base, donor, tmp_path, out):
    scale_new_rows(base, donor, 20)
    options = {"method": "omp", "text": vocabs.prose(tmp_path / "text")}
    with pytest.raises(RegraftError, match=r"worse than mean rows.*--force"):
        regraft.transplant(base, donor, out, **options)
    assert not out.exists()
    assert "worse than mean rows" in " ".join(regraft.transplant(base, donor, out, **options, force=True).warnings)


def test_rows_that_fail_the_audit_are_never_published(base, donor, out):
    scale_new_rows(base, donor, 1e4)
    with pytest.raises(RegraftError, match="100 times the usual norm"):
        regraft.transplant(base, donor, out, method="omp", force=True)
    assert not out.exists()


def test_a_model_that_cannot_be_measured_is_still_written(base, donor, tmp_path, out):
    encoder = model_with(vocabs.byte_level(), tmp_path / "encoder", "bert")
    assert "does not predict text from left to right" in " ".join(regraft.transplant(encoder, donor, out).warnings)
    tiny.edit_json(base / "config.json", model_type="tomorrow", architectures=["TomorrowForCausalLM"])
    assert "were not measured" in " ".join(regraft.transplant(base, donor, out, overwrite=True).warnings)
    assert_copied(base, out, {"Ġkal": "Ġkal"}, HEAD)


@pytest.mark.hub
def test_the_pair_that_plain_omp_destroys(published, tmp_path, out):
    base = published("distilbert/distilgpt2")
    donor = vocabs.cut(published("HuggingFaceTB/SmolLM2-135M"), tmp_path / "donor", 12_000)
    text = Path(regraft.__file__).parent / "fitting" / "requests.txt"
    scores = regraft.transplant(base, donor, out, method="omp", k=8, text=text, max_tokens=400).scores
    assert scores.after.value < 1.02 * scores.mean_rows.value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "--method must be one of"),
        ({"method": "mean", "k": 3}, "mean has none"),
        ({"k": 0}, "--k must be at least 1"),
        ({"vocab_size": 9}, "--vocab-size 9 is too small"),
        ({"donor": None}, "either a DONOR"),
        ({"add_tokens": "a"}, "either a DONOR"),
        ({"donor": None, "add_tokens": "a", "method": "ridge"}, "need a donor's weights"),
        ({"donor": None, "add_tokens": "</s>"}, "has every token"),
        ({"donor": None, "add_tokens": '["a", 1]'}, "no list of tokens"),
        ({"map": "nowhere: a"}, "'nowhere' is not a token"),
        ({"map": "a: b\na: c"}, "two texts"),
        ({"map": "<|turn|>:"}, "no text"),
        ({"map": "<|turn|>: \\n"}, "double quotes"),
        ({"map": "a = b"}, "maps no tokens"),
    ],
)
def test_refusals(options, message, base, donor, tmp_path, out):
    for option in options.keys() & {"map", "add_tokens"}:
        (tmp_path / option).write_text(options[option])
        options = options | {option: tmp_path / option}
    with pytest.raises(RegraftError, match=message):
        regraft.transplant(base, **{"donor": donor, "output": out} | options)
    assert not out.exists()


# The same bytes, however the jobs run


def test_workers_memory_and_resuming_change_nothing(base, donor, tmp_path, out, small_jobs, monkeypatch):
    first = regraft.transplant(base, donor, tmp_path / "first", method="ridge", workers=1, memory="2GB")
    with monkeypatch.context() as patch:
        patch.setattr("regraft.checkpoint.staging.Stage.publish", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            regraft.transplant(base, donor, out, method="ridge", workers=3)
    assert not out.exists()
    monkeypatch.setattr(new_rows, "spill", lambda *_: pytest.fail("A finished job ran again."))
    monkeypatch.setattr("regraft.formats.container.Slot.write", lambda *_: pytest.fail("A block was written again."))
    assert regraft.transplant(base, donor, out, method="ridge", resume=True).checks == first.checks
    tiny.assert_same_bits(out, tmp_path / "first")


def test_too_little_memory_is_refused_with_the_amount_that_would_do(base, donor, out):
    with pytest.raises(RegraftError, match=r"Run it with --memory (\w+)") as refusal:
        regraft.transplant(base, donor, out, method="omp", memory="100MB")
    regraft.transplant(base, donor, out, method="omp", memory=named_size(refusal.value))
    assert regraft.verify(out).ok


def test_ray_gives_the_same_bytes(base, donor, tmp_path, out):
    pytest.importorskip("ray")
    regraft.transplant(base, donor, tmp_path / "here", method="ridge")
    assert regraft.transplant(base, donor, out, ray="local", workers=1, max_tokens=99, force=True).scores
    tiny.assert_same_bits(out, tmp_path / "here")
    assert tiny.read_json(out / "regraft.json")["execution"]["nodes"]


def test_the_commands_and_assisted_generation(base, donor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "BASE gives the weights" in run("transplant", "--help").stdout
    printed = run("transplant", "base", "donor", "-o", "draft", "--max-tokens", 99, "--force").stdout
    assert "bits per byte" in printed
    assert "next: regraft audit base donor draft" in printed
    assert (
        "draft passes its audit" in run("audit", "base", "donor", "draft", "--weights-only", "--html", "a.html").stdout
    )
    run("report", "draft")
    assert "shared rows" in Path("a.html").read_text(encoding="utf-8")
    assert "by ridge" in Path("draft/report.html").read_text(encoding="utf-8")
    target, prompt = tiny.load(donor), vocabs.donors()("kal tur", return_tensors="pt")
    assisted = target.generate(**prompt, assistant_model=tiny.load(tmp_path / "draft"), max_new_tokens=8)
    assert assisted.equal(target.generate(**prompt, max_new_tokens=8))
