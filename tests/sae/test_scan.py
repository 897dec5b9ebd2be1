"""`sae scan`, against one stock forward pass for each window."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import regraft
from regraft import RegraftError
from regraft.data import corpus
from regraft.data.text import open_text
from regraft.sae import top_windows
from regraft.sae.scan import _distinct
from support import saes, tiny
from support.cli import named_size

TEXTS = [*tiny.sentences(12, length=19), *tiny.sentences(3, length=5, seed=1), "w9 </s> w8 <s> unheard w7"]


@pytest.fixture
def scan(tmp_path, out):
    saes.model_in(tmp_path / "model")
    saes.saelens(tmp_path / "sae")

    def run(texts=TEXTS, output=out, **options):
        if isinstance(texts, list):
            texts = tiny.write_rows(tmp_path / "corpus.jsonl", texts)
        return regraft.sae_scan(tmp_path / "model", tmp_path / "sae", output, text=texts, **options)

    return run


@pytest.fixture
def many_shards(monkeypatch):
    monkeypatch.setattr(corpus, "_SMALL_SHARD", 100)


def tables(folder):
    return load_file(folder / "max_acts.safetensors")


def outputs(folder):
    return {name: content for name, content in tiny.snapshot(folder).items() if name.suffix != ".json"}


def test_top_windows_and_counts(scan, many_shards, out, tmp_path):
    result = scan(window=8, top=3, batch_size=2)
    acts, fired = saes.plain_scan(tiny.build(), TEXTS, length=8)
    saes.assert_scan_matches(out, acts, fired)
    assert (result.documents, result.windows, result.tokens, result.special_tokens) == (16, 40, 246, 3)
    assert result.dead == (fired == 0).nonzero()[:, 0].tolist()
    assert sum(result.firing_rates.values()) == 48 - len(result.dead)
    assert result.active_per_token == pytest.approx(fired.sum() / 246)
    found = tables(out)
    for ids, (line, offset), length in zip(
        *(found[key].flatten(0, 1) for key in ("max_tokens", "max_src", "lengths")), strict=True
    ):
        assert ids[:length].tolist() == saes.ids_of(TEXTS[line - 1])[offset : offset + length]
    window = result.samples[0].windows[0]
    assert window.activations == pytest.approx(
        acts[tuple(saes.ids_of("".join(window.pieces)))][:, result.samples[0].feature].tolist(), abs=1e-4
    )
    inputs = [tmp_path / name for name in ("model", "sae", "corpus.jsonl")]
    checked = regraft.verify(out, inputs)
    assert (checked.faults, list(checked.inputs.values())) == ([], ["model", "SAE", "text"])


@pytest.mark.parametrize("batch_size", [1, 32])
def test_texts_of_3_and_12_tokens(batch_size, scan, out):
    texts = [*tiny.sentences(1, length=3), *tiny.sentences(1, length=12, seed=1)]
    assert scan(texts, batch_size=batch_size).tokens == 15
    saes.assert_scan_matches(out, *saes.plain_scan(tiny.build(), texts))


def test_a_token_of_200_times_the_median_norm(scan, out, tmp_path):
    model, texts = tiny.build(), [*tiny.sentences(5, words=range(4, 63)), "w5 w63 w6"]
    median = scan(texts, dry_run=True).median_norm
    row = model.model.embed_tokens.weight.data[63]
    row *= 200 * median / row.norm()
    saes.model_in(tmp_path / "model", model)
    result = scan(texts)
    assert (result.outliers, result.tokens) == (1, 102)
    saes.assert_scan_matches(out, *saes.plain_scan(model, texts, skipped=[63]))


def test_the_last_block_is_read_before_the_final_norm(scan, out):
    assert scan(TEXTS[:3], layer=1).module == "model.layers.1"
    saes.assert_scan_matches(out, *saes.plain_scan(tiny.build(), TEXTS[:3], module="model.layers.1"))


@pytest.mark.parametrize(("family", "module"), [("gpt2", "transformer.h.0"), ("bert", "bert.encoder.layer.0")])
def test_other_families_with_padding(family, module, scan, out, tmp_path):
    saes.model_in(tmp_path / "model", tiny.build(family))
    assert scan(TEXTS[-4:]).module == module
    saes.assert_scan_matches(out, *saes.plain_scan(tiny.build(family), TEXTS[-4:], module=module))


def test_a_model_with_an_adapter_on_conversations(scan, adapter, out, tmp_path):
    template = "{% for turn in messages %}<s> {{ turn.content }} </s> {% endfor %}"
    tiny.save(tiny.tokenizer(chat_template=template), tmp_path / "model")
    turns = [{"role": "user", "content": "w4 w5"}, {"role": "assistant", "content": "w6"}]
    text = tiny.write_rows(tmp_path / "chats.jsonl", [{"messages": turns}])
    regraft.sae_scan(f"{tmp_path / 'model'}+{adapter}", tmp_path / "sae", out, text=text)
    merged = tiny.in_peft(tiny.build(), adapter).merge_and_unload()
    saes.assert_scan_matches(out, *saes.plain_scan(merged, ["<s> w4 w5 </s> <s> w6 </s>"]))


def test_one_attention_head(scan, out, tmp_path):
    own, model = saes.weights(width=8), tiny.build()
    saes.saelens(tmp_path / "sae", own, "blocks.0.attn.hook_z", {"hook_head_index": 2})
    scan(TEXTS[:3])
    model.model.layers[0].self_attn.o_proj = torch.nn.Identity()
    expected = saes.plain_scan(
        model, TEXTS[:3], lambda x: saes.jumprelu(x[:, 16:24], own), module="model.layers.0.self_attn"
    )
    saes.assert_scan_matches(out, *expected)
    with pytest.raises(RegraftError, match="single attention head, which the maemm trainers cannot"):
        scan(maemm=True, overwrite=True)


def test_the_model_stops_at_the_hook(scan, monkeypatch):
    ran, block = set(), type(tiny.build().model.layers[0].self_attn)
    forward = block.forward
    monkeypatch.setattr(block, "forward", lambda self, *a, **k: ran.add(self.layer_idx) or forward(self, *a, **k))
    scan()
    assert ran == {0}


def test_an_input_scale_and_centring(scan, out, tmp_path):
    saes.saelens(tmp_path / "sae", normalize_activations="expected_average_only_in")
    with pytest.raises(RegraftError, match="--input-scale"):
        scan()
    scan(TEXTS[:3], input_scale=3, center=True)
    expected = saes.plain_scan(tiny.build(), TEXTS[:3], lambda x: saes.jumprelu(3 * (x - x.mean(1, keepdim=True))))
    saes.assert_scan_matches(out, *expected)


def test_repeated_documents_are_kept_once_and_counted(scan, many_shards, out):
    texts = [TEXTS[0], *TEXTS[:4] * 5]
    assert scan(texts).duplicates == 17
    saes.assert_scan_matches(out, *saes.plain_scan(tiny.build(), texts))


def test_reconstruction_tells_the_right_layer_from_a_wrong_one(scan, tmp_path):
    """The SAE rebuilds whatever lies in the subspace of the embeddings."""
    model, basis = tiny.build(), torch.eye(32)[:8]
    model.model.embed_tokens.weight.data[:, 8:] = 0
    saes.model_in(tmp_path / "model", model)
    rows = torch.cat([basis, -basis])
    own = {"W_enc": rows.T.contiguous(), "W_dec": rows, "b_enc": torch.zeros(16), "b_dec": torch.zeros(32)}
    saes.saelens(tmp_path / "sae", own, "hook_embed", {"model_name": "tiny"}, architecture="standard")
    right, wrong = scan(dry_run=True), scan(module="layers.1.mlp", dry_run=True)
    assert (right.reconstruction.explained_variance, right.warnings) == (pytest.approx(1), [])
    assert wrong.reconstruction.explained_variance < 0.5
    assert "wrong layer or model" in wrong.warnings[0]
    assert "trained on tiny" in wrong.warnings[0]


def test_centring_that_the_config_does_not_mention_is_found(scan, out, tmp_path):
    """The SAE rebuilds any vector whose mean is 0. Its encoder is not blind to the mean, which it never met."""
    basis = torch.eye(32) - 1 / 32
    rows = torch.cat([basis, -basis])
    own = {"W_enc": rows.T.contiguous() + 1, "W_dec": rows, "b_enc": torch.zeros(64), "b_dec": torch.zeros(32)}
    saes.saelens(tmp_path / "sae", own, architecture="standard")
    assert scan().reconstruction.explained_variance == pytest.approx(1)
    centred = saes.plain_scan(tiny.build(), TEXTS, lambda x: saes.pre(x - x.mean(1, keepdim=True), own).relu())
    saes.assert_scan_matches(out, *centred)
    assert scan(center=False, dry_run=True, overwrite=True).reconstruction.explained_variance < 0.99


def test_what_cannot_be_told_or_used_is_refused(scan, tmp_path):
    with pytest.raises(RegraftError, match=r"read the output of a block.*without --maemm"):
        scan(module="layers.1.mlp", maemm=True)
    shutil.rmtree(tmp_path / "sae")
    saes.dictionary_learning(tmp_path / "sae", dict_class=None)
    with pytest.raises(RegraftError, match="TopK and BatchTopK"):
        scan(layer=0)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"apply_b_dec_to_input": False}, {"input_scale": 3, "center": True}),
        ({"architecture": "topk", "k": 4, "rescale_acts_by_decoder_norm": True}, {"center": True}),
    ],
)
def test_what_the_maemm_trainers_load(settings, options, scan, out, tmp_path):
    saes.saelens(tmp_path / "sae", **settings)
    scan(maemm=True, **options)
    sae, found = torch.load(out / "sae.pt"), torch.load(out / "max_acts.pt")
    torch.testing.assert_close(sae["decoder.weight"].norm(dim=0), torch.ones(48))
    assert found["max_tokens"].equal(tables(out)["max_tokens"])
    for feature in found["fire_counts"].topk(3).indices:
        length = found["lengths"][feature, 0]
        hidden = saes.hidden_states(tiny.build(), found["max_tokens"][feature, 0, :length].tolist())
        theirs = ((hidden - sae["b_dec"]) @ sae["encoder.weight"].T + sae["encoder.bias"]).relu()[:, feature]
        stored = found["max_acts"][feature, 0, :length]
        torch.testing.assert_close(theirs[stored > 0], stored[stored > 0], atol=1e-4, rtol=1e-4)
    for name, pair in {"a": (tmp_path / "sae", out), "b": (out / "sae.pt", out / "max_acts.pt")}.items():
        regraft.sae_bank(*pair, tmp_path / name, tokenizer=tmp_path / "model")
    np.testing.assert_allclose(*(regraft.Bank(tmp_path / name).vectors for name in "ab"), atol=1e-6)


class TestTheSameBytes:
    @pytest.fixture
    def again(self, scan, many_shards, out, tmp_path):
        options = {"maemm": True, "window": 8, "top": 2}
        scan(workers=1, **options)
        return lambda **more: scan(tmp_path / "corpus.jsonl", tmp_path / "again", **options, **more)

    def test_whatever_the_workers_and_memory(self, again, out, tmp_path):
        with pytest.raises(RegraftError, match=r"Run it with --memory \w+") as refusal:
            again(memory="300MB")
        again(workers=3, memory=named_size(refusal.value))
        assert outputs(tmp_path / "again") == outputs(out)

    def test_after_an_interruption(self, again, out, tmp_path, monkeypatch):
        started, distinct = [], _distinct

        def stop_at_the_twelfth(windows):
            started.append(1)
            if len(started) == 12:
                raise KeyboardInterrupt
            return distinct(windows)

        monkeypatch.setattr("regraft.sae.scan._distinct", stop_at_the_twelfth)
        with pytest.raises(KeyboardInterrupt):
            again(workers=1)
        assert not (tmp_path / "again").exists()
        before = len(started)
        again(resume=True, workers=2)
        assert 0 < len(started) - before <= len(corpus.shards_of(open_text(tmp_path / "corpus.jsonl"), tmp_path)) - 8
        assert outputs(tmp_path / "again") == outputs(out)

    def test_on_ray(self, again, out, tmp_path):
        pytest.importorskip("ray")
        again(ray="local", workers=1)
        assert outputs(tmp_path / "again") == outputs(out)
        assert tiny.read_json(tmp_path / "again" / "regraft.json")["execution"]["nodes"]


@pytest.mark.parametrize("form", ["plain", "windows", "capitals"])
def test_a_corpus_as_people_save_it(form, scan, many_shards, out, tmp_path):
    lines = [f'{{"Text": "{text}", "id": 1}}' for text in TEXTS[:5]] if form == "capitals" else TEXTS[:5]
    content = "\ufeff" + "\r\n\r\n".join(lines) if form == "windows" else "\n".join(lines)
    (tmp_path / "saved.txt").write_bytes(content.encode())
    assert scan(tmp_path / "saved.txt").documents == 5
    saes.assert_scan_matches(out, *saes.plain_scan(tiny.build(), TEXTS[:5]))


def test_a_line_longer_than_a_shard_is_cut_between_words(tmp_path):
    words = " ".join(tiny.sentences(3000)).split()
    (tmp_path / "line.txt").write_text(" ".join(words))
    shards = corpus.shards_of(open_text(tmp_path / "line.txt"), tmp_path)
    parts = [passage.scored for shard in shards for _, passage in shard.documents()]
    assert len(parts) > 2
    assert [word for part in parts for word in part.split()] == words


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"texts": [*TEXTS, {"title": "w3", "abstract": "w4"}]}, "Line 17 of .*corpus.jsonl .*`text`"),
        ({"texts": [" "]}, "holds no text"),
        ({"texts": ["not in the vocabulary"]}, "no ordinary tokens"),
        ({"layer": 2}, "no layer 2: its 2 layers are 0 to 1"),
        ({"module": "layers.0.mpl"}, r"Did you mean model.layers.0.mlp\?"),
        ({"module": "layers.0.mlp.up_proj"}, "reads vectors of width 32, but .*up_proj .* has width 48"),
        ({"window": 64}, "--window is 64, but .* at most 63 tokens"),
        ({"top": 0}, "--top must be at least 1"),
    ],
)
def test_refusals(options, message, scan, many_shards, out):
    with pytest.raises(RegraftError, match=message):
        scan(**options)
    assert not out.exists()


@given(st.lists(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 9)), unique=True, min_size=1), max_size=5))
def test_the_table_keeps_what_sorting_everything_would(offers):
    def peak(feature, window):
        return (feature + window) % 3 + 1

    table = top_windows.TopWindows(3, 2, 1)
    for offer in offers:
        features, windows = np.array(offer).T
        acts, tokens = np.float32(peak(features, windows))[:, None], windows[:, None]
        table.offer(top_windows.Entries(features, windows << 40, acts, tokens, tokens.repeat(3, 1)))
    table.sort()
    for feature in range(3):
        seen = {(peak(feature, window), window) for offer in offers for own, window in offer if own == feature}
        expected = [*sorted(seen, reverse=True), (0, 0), (0, 0)][:2]
        assert list(zip(table.acts[feature, :, 0], table.tokens[feature, :, 0], strict=True)) == expected
        assert table.floor[feature] == expected[-1][0]


def test_repeats_are_estimated_in_bounded_memory():
    keys, repeats = np.random.default_rng(0).integers(-(2**62), 2**62, 300_000), top_windows.Repeats()
    for part in (keys[:150_000], keys[150_000:], keys[:100_000]):
        repeats.add(part, np.ones(len(part)))
    assert (repeats.share, len(repeats.keys)) == (pytest.approx(0.25, abs=0.005), 2**16)
