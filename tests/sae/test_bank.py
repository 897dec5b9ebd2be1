"""`sae bank` against maemm's recipe, and what reads a bank: `Bank`, `verify`, `sae score`. Also `sae show`."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import regraft
from regraft import RegraftError
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine.runner import Runner
from regraft.models.vocabulary import Vocabulary
from regraft.sae import neighbours
from regraft.sae.autoencoder import Directions
from regraft.sae.windows import WindowCodec
from support import FROZEN, saes, tiny
from support.cli import run

OWN = saes.weights()
V1 = FROZEN / "v1" / "sae"


def byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_tokens(["<think>", "é €", "né"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    return WindowCodec(Vocabulary(Checkpoint("bytes", {}, {}, ()), lambda _: tokenizer))


BYTES = byte_level()


@pytest.fixture(scope="module")
def scanned(tmp_path_factory):
    """A model, an SAE, their scan and its bank."""
    folder = tmp_path_factory.mktemp("scanned")
    model, sae = saes.model_in(folder / "model"), saes.saelens(folder / "sae")
    regraft.sae_scan(model, sae, folder / "scan", text=tiny.write_rows(folder / "text.jsonl", tiny.sentences(30)))
    regraft.sae_bank(sae, folder / "scan", folder / "bank", tokenizer=model)
    return folder


@pytest.fixture
def bank(scanned, tmp_path, out):
    """From a bare ae.pt and max-acts that regraft did not write."""
    saes.dictionary_learning(tmp_path, dict_class=None)
    saes.max_acts(tmp_path / "acts.pt")

    def build(**options):
        options = {"tokenizer": scanned / "model", "overwrite": True} | options
        return regraft.sae_bank(tmp_path / "ae.pt", tmp_path / "acts.pt", out, **options)

    return build


def assert_bank_is(folder, vectors, records, split, stats):
    np.testing.assert_allclose(np.fromfile(folder / "vecs.f32", "<f4"), vectors.flatten(), atol=1e-6)
    assert (folder / "records.jsonl").read_text() == "".join(json.dumps(record) + "\n" for record in records)
    assert (tiny.read_json(folder / "split.json"), tiny.read_json(folder / "build_stats.json")) == (split, stats)


def as_foreign(source, folder):
    return Path(shutil.copytree(source, folder, ignore=shutil.ignore_patterns("regraft*")))


class TestBank:
    @pytest.mark.parametrize(
        "recipe",
        [{}, {"n_features": 20, "seed": 3, "eval_frac": 0.33}, {"n_features": 99, "targets": 9, "min_act": 3.0}],
    )
    def test_it_follows_the_recipe(self, recipe, bank, out, tmp_path, scanned):
        result = bank(**recipe)
        expected = saes.plain_bank(OWN["W_enc"].T, torch.load(tmp_path / "acts.pt"), **recipe)
        assert_bank_is(out, *expected)
        pairs = [(record["feature"], record["target_text"]) for record in expected[1]]
        assert result.repeated_targets == len(pairs) - len(set(pairs)) > 0
        assert "too small for maemm's RL trainer" in result.warnings[0]
        checked = regraft.verify(out, [tmp_path / "ae.pt", tmp_path / "acts.pt", scanned / "model"])
        assert (checked.faults, list(checked.inputs.values())) == ([], ["SAE", "max-acts", "tokenizer"])

    def test_rows_that_straddle_blocks(self, bank, out, tmp_path):
        own = saes.weights(features=1200, width=1001)
        saes.dictionary_learning(tmp_path, own, dict_class=None)
        tables = torch.load(saes.max_acts(tmp_path / "acts.pt", features=1200))
        result = bank(direction="decoder", workers=3)
        assert (result.size > 4 << 20, result.warnings) == (True, [])
        assert_bank_is(out, *saes.plain_bank(own["W_dec"], tables))
        assert regraft.verify(out).faults == []

    def test_the_later_layout_of_max_acts(self, bank, out, tmp_path):
        tables = torch.load(tmp_path / "acts.pt")
        peaks, lengths = tables["max_acts"].amax(2).half(), torch.full((48, 5), 4)
        padded, unpadded = (tables["max_tokens"].index_fill(2, torch.arange(2), pad) for pad in (9, 0))
        later = {"max_tokens": padded.int(), "max_acts": peaks.where(peaks > 0, -1), "lengths": lengths, "pad_id": 9}
        torch.save(later, tmp_path / "acts.pt")
        bank()
        assert_bank_is(out, *saes.plain_bank(OWN["W_enc"].T, {"max_tokens": unpadded, "max_acts": peaks[..., None]}))

    def test_what_the_format_lacks(self, scanned):
        info, split = (tiny.read_json(scanned / "bank" / name) for name in ("regraft_bank.json", "split.json"))
        peaks = load_file(scanned / "scan" / "max_acts.safetensors")["max_acts"].amax((1, 2))
        assert info["corpus_peaks"] == {str(feature): peaks[feature].item() for feature in split["eval"]}
        assert (info["width"], info["layer"], info["model"]) == (32, 0, "model")
        assert info["model_fingerprint"] == regraft.fingerprint(scanned / "model").id

    def test_zero_encoder_columns(self, bank, out, tmp_path):
        """Feature 0 is dead. Feature 3 is kept alive, as a bias can."""
        saes.dictionary_learning(tmp_path, OWN | {"W_enc": OWN["W_enc"].index_fill(1, torch.tensor([0, 3]), 0)})
        assert "row is zero: 3." in bank(eval_frac=0).warnings[0]
        np.testing.assert_allclose(np.linalg.norm(regraft.Bank(out).vectors, axis=1), 1, atol=1e-6)

    def test_near_duplicates(self, bank, out, tmp_path):
        assert bank().near_duplicates == []
        ours, theirs, encoder = regraft.Bank(out).held_out[3], regraft.Bank(out)[7]["feature"], OWN["W_enc"].clone()
        encoder[:, ours] = 5 * encoder[:, theirs] + encoder[:, ours]
        saes.dictionary_learning(tmp_path, OWN | {"W_enc": encoder})
        (pair,) = bank().near_duplicates
        cosine = torch.cosine_similarity(encoder[:, ours], encoder[:, theirs], dim=0).item()
        assert (pair.held_out, pair.train, pair.cosine) == (ours, theirs, pytest.approx(cosine, abs=1e-4))

    @pytest.mark.parametrize("width", [300, 2500])
    def test_hashing_finds_the_pairs_that_all_products_do(self, width, monkeypatch):
        rows = tiny.noise(4000, width) + 0.5
        rows[:400] = rows[2000:2400] + torch.linspace(0.1, 0.7, 400)[:, None] * (rows[:400] - 0.5)
        arguments = (Directions(rows, centred=False), np.arange(2000), np.arange(2000, 4000))
        with Runner() as runner:
            runner.use_torch("cpu")
            exact = neighbours.near_duplicates(runner, *arguments)
            monkeypatch.setattr(neighbours, "_MOST_PRODUCTS", 0)
            assert neighbours.near_duplicates(runner, *arguments) == exact
        assert 250 < len(exact) < 350

    @pytest.mark.parametrize(
        ("acts", "options", "message"),
        [
            ({"features": 40}, {}, "for another SAE: it has 40 features, and .*ae.pt has 48"),
            ({"max_tokens": torch.full((48, 5, 6), 70)}, {}, "ids from 70 to 70, but .* has 64 tokens"),
            ({}, {"min_act": 99}, r"empty: none of the 48 features .* --min-act 99. The highest peak is \d"),
            ({}, {"eval_frac": 1}, r"empty: --eval-frac 1 holds out all \d+ features"),
            ({"max_tokens": torch.full((48, 5, 6), 2)}, {}, r"empty: .* all \d+ texts .* fewer than 3 characters"),
            ({"max_acts": torch.ones(48, 4)}, {}, r"\[48, 5, 6\], and max_acts has \[48, 4\]"),
            ({"max_acts": torch.full((48, 5), torch.nan)}, {}, "max_acts in .* holds NaN"),
            ({}, {"eval_frac": 50}, "--eval-frac must be from 0 to 1"),
            ({}, {"memory": "100MB"}, "Run it with --memory"),
        ],
    )
    def test_refusals(self, acts, options, message, bank, out, tmp_path):
        saes.max_acts(tmp_path / "acts.pt", **acts)
        with pytest.raises(RegraftError, match=message):
            bank(**options)
        assert not out.exists()

    def test_a_stray_id_is_refused_in_any_window_that_fired(self, bank, out, tmp_path):
        bank()
        tables, held_out = torch.load(tmp_path / "acts.pt"), tiny.read_json(out / "split.json")["eval"][0]
        tables["max_tokens"][0] = -1  # This feature is dead, so its windows are filler.
        torch.save(tables, tmp_path / "acts.pt")
        bank()
        tables["max_tokens"][held_out, :, 3] = 99
        torch.save(tables, tmp_path / "acts.pt")
        with pytest.raises(RegraftError, match="ids from 0 to 99"):
            bank()

    def test_an_encoder_with_nan_is_refused(self, bank, tmp_path):
        saes.dictionary_learning(tmp_path, OWN | {"W_enc": OWN["W_enc"].index_fill(1, torch.tensor(5), torch.nan)})
        with pytest.raises(RegraftError, match=r"encoder\.weight in .* holds NaN"):
            bank()

    def test_a_scan_knows_its_sae_and_its_tokenizer(self, scanned, out, tmp_path):
        scan, model, other = scanned / "scan", scanned / "model", saes.saelens(tmp_path / "other", saes.weights(1))
        with pytest.raises(RegraftError, match=r"another SAE: it records the fingerprint 1:\w+, and .*other has 1:\w+"):
            regraft.sae_bank(other, scan, out, tokenizer=model)
        with pytest.raises(RegraftError, match="mean other tokens"):
            regraft.sae_bank(scanned / "sae", scan, out, tokenizer=tiny.save(tiny.tokenizer(80), tmp_path / "larger"))
        regraft.sae_bank(saes.sparsify(tmp_path / "converted"), scan, out, tokenizer=model)
        assert (out / "vecs.f32").read_bytes() == (scanned / "bank" / "vecs.f32").read_bytes()


class TestReading:
    def test_as_a_dataset(self, scanned):
        bank = regraft.Bank(scanned / "bank")
        batch = next(iter(torch.utils.data.DataLoader(bank, batch_size=len(bank))))
        torch.testing.assert_close(batch["vector"], torch.nn.functional.normalize(OWN["W_enc"].T)[batch["feature"]])
        assert isinstance(bank.vectors, np.memmap)
        assert bank.vectors.tobytes()[:64] not in pickle.dumps(bank)
        assert pickle.loads(pickle.dumps(bank))[-1]["vector"].equal(batch["vector"][-1])

    def test_a_bank_without_a_receipt(self, scanned, out):
        assert "consistent vec bank" in run("verify", as_foreign(scanned / "bank", out)).stdout
        np.fromfile(out / "vecs.f32", "<f4").astype("<f2").tofile(out / "vecs.f16")
        (out / "vecs.f32").unlink()
        assert regraft.verify(out).bank.width == regraft.Bank(out).width == 32

    @pytest.mark.parametrize(
        ("name", "damage", "fault"),
        [
            ("vecs.f32", lambda data: data[:-4], "which is not the"),
            ("vecs.f32", lambda data: b"\xff" * 4 + data[4:], "NaN or infinite values, in row 0"),
            ("vecs.f32", lambda data: data + data, "At width 64, vecs.f32 has no unit vector"),
            ("vecs.f32", lambda data: data[128:] + data[:128], "not equal and adjacent"),
            ("records.jsonl", lambda data: data + b"\n", "is blank"),
            ("records.jsonl", lambda data: b"".join(data.splitlines(True)[::-1]), "not in the order of the rows"),
            ("records.jsonl", lambda data: b"", "0 records, so the bank is empty"),
            ("split.json", lambda data: data.replace(b'"eval": [', b'"eval": [0, 1, 2, 3, 4, '), "rows for held-out"),
            ("build_stats.json", lambda data: data.replace(b'feature": 3', b'feature": 2'), "targets_per_feature 2"),
        ],
    )
    def test_verify_finds(self, name, damage, fault, scanned, out):
        path = as_foreign(scanned / "bank", out) / name
        path.write_bytes(damage(path.read_bytes()))
        assert fault in run("verify", out, status=1).stdout

    def test_the_receipts_make_pages(self, scanned, tmp_path):
        for name, fact in {"scan": "of the variance", "bank": "held out"}.items():
            regraft.report(scanned / name, tmp_path / "page.html")
            assert fact in (tmp_path / "page.html").read_text(encoding="utf-8")

    def test_version_1(self, scanned, out):
        assert regraft.verify(V1 / "bank").faults == regraft.verify(V1 / "scan").faults == []
        regraft.sae_bank(V1 / "sae", V1 / "scan", out, tokenizer=scanned / "model")
        for name in ("records.jsonl", "split.json"):
            assert (out / name).read_bytes() == (V1 / "bank" / name).read_bytes()


class TestScore:
    @pytest.fixture
    def score(self, scanned, tmp_path):
        def call(texts, bank=scanned / "bank", model=scanned / "model", sae=scanned / "sae", **options):
            if isinstance(texts, list):
                texts = tiny.write_rows(tmp_path / "t.jsonl", [{"feature": own, "text": text} for own, text in texts])
            return regraft.sae_score(model, sae, bank, texts=texts, **options)

        return call

    @pytest.fixture
    def held_out(self, scanned):
        return regraft.Bank(scanned / "bank").held_out

    def test_the_metrics(self, score, held_out, scanned):
        texts = [*tiny.sentences(12, length=9), *tiny.sentences(12, length=2, seed=1)]
        rows = list(zip(held_out[:12] * 2, texts, strict=True))
        result, model, best = score(rows, batch_size=5), tiny.build(), {}
        peaks = load_file(scanned / "scan" / "max_acts.safetensors")["max_acts"].amax((1, 2))
        for feature, text in rows:
            hidden = saes.hidden_states(model, saes.ids_of(text))
            at_peak = saes.pre(hidden)[saes.pre(hidden)[:, feature].argmax()]
            cosine = torch.cosine_similarity(hidden, OWN["W_enc"][:, feature]).max()
            own = (at_peak[feature].relu(), 1 + (at_peak > at_peak[feature]).sum(), cosine, peaks[feature])
            best[feature] = max(best.get(feature, []), list(map(float, own)))
        activation, rank, cosine, peak = np.array(list(best.values())).T
        expected = {
            "norm_act": activation / peak,
            "fired": activation > 1,
            "beat_corpus": activation > peak,
            "unverbalized_frac": activation <= 1,
            "unverbalized_p10": activation < 0.1 * peak,
            "rank1_frac": rank == 1,
            "mean_rank": rank,
            "mrr": 1 / rank,
            "cosine": cosine,
        }
        means = {name: values.mean() for name, values in expected.items()}
        assert result.model_dump(include=set(expected)) == pytest.approx(means, abs=1e-4)

    def test_the_corpus_scores_1_and_the_control_less(self, score, held_out, scanned):
        shown = regraft.sae_show(scanned / "sae", scanned / "scan", tokenizer=scanned / "model", feature=held_out)
        result = score([(own.feature, own.windows[0].text) for own in shown.features])
        assert (result.norm_act, result.beat_corpus, result.warnings) == (pytest.approx(1, abs=1e-4), 0, [])
        assert result.control.norm_act < 0.8
        assert 0 < result.random_cosine < result.cosine

    def test_a_text_without_tokens_scores_0(self, score, held_out):
        result = score([(held_out[0], ""), (held_out[1], "</s>")])
        assert (result.norm_act, result.mean_rank, result.cosine) == (0, 48, 0)
        assert result.warnings == ["An empty text scores 0, and there is 1."]

    def test_a_bank_that_regraft_did_not_write(self, score, held_out, scanned, out, tmp_path):
        (tmp_path / "t.csv").write_text(f"Feature;Text\r\n{held_out[0]}.0;w4 w9 w11\r\n", encoding="utf-8-sig")
        with pytest.raises(RegraftError, match="Give --max-acts"):
            score(tmp_path / "t.csv", as_foreign(scanned / "bank", out))
        foreign = score(tmp_path / "t.csv", out, max_acts=scanned / "scan")
        assert (foreign.features, foreign.warnings) == (score([(held_out[0], "w4 w9 w11")]).features, [])

    def test_mismatches(self, score, held_out, scanned, tmp_path):
        rows, trained = [(held_out[0], "w4")], regraft.Bank(scanned / "bank")[0]["feature"]
        with pytest.raises(RegraftError, match=f"Line 2 of .* feature {trained}, which .* does not hold out"):
            score([*rows, (trained, "w4")])
        with pytest.raises(RegraftError, match="for another SAE: it records the fingerprint"):
            score(rows, sae=saes.saelens(tmp_path / "other", saes.weights(1)))
        with pytest.raises(RegraftError, match=r"it has width 32, and .* has 16"):
            score(rows, sae=saes.saelens(tmp_path / "other", saes.weights(width=16)))
        other = saes.model_in(tmp_path / "model", tiny.build(seed=1))
        for mismatch in ({"model": other}, {"layer": 1}):
            with pytest.raises(RegraftError, match="would not be comparable"):
                score(rows, **mismatch)
        weights, place = score(rows, model=other, layer=1, any_base=True).warnings
        assert "whose weights are not those of" in weights
        assert "were read at model.layers.1" in place


class TestShow:
    def test_the_peak_is_marked(self, scanned):
        tables = load_file(scanned / "scan" / "max_acts.safetensors")
        feature = int(tables["fire_counts"].argmax())
        token = tables["max_tokens"][feature, 0, tables["max_acts"][feature, 0].argmax()]
        arguments = ("sae", "show", scanned / "sae", scanned / "scan", "--tokenizer", scanned / "model", "--feature")
        heading, first, _, _ = run(*arguments, feature, "--top", 2).stdout.splitlines()
        assert heading.startswith(f"Feature {feature}: peak {tables['max_acts'][feature].max():.4g}, active on")
        assert f"w{token}]]" in first
        assert "its 48 features are 0 to 47" in run(*arguments, 48, status=2).stderr

    def test_a_window_of_the_later_layout_ends_at_its_peak(self, scanned, tmp_path):
        tokens, lengths = torch.tensor([9, 4, 5]).repeat(48, 1, 1), torch.full((48, 1), 2)
        torch.save({"max_tokens": tokens, "max_acts": torch.ones(48, 1), "lengths": lengths}, tmp_path / "acts.pt")
        shown = regraft.sae_show(scanned / "sae", tmp_path / "acts.pt", tokenizer=scanned / "model", feature=3)
        (window,) = shown.features[0].windows
        assert (window.pieces, window.activations) == (["w4", " w5"], [None, 1])

    def test_the_bytes_of_a_character_are_one_piece(self):
        window = BYTES.window(BYTES.encode(["a€b"])[0], [0, 1, 3, 2, 0])
        assert (window.pieces, window.activations) == (["a", "€", "b"], [0, 3, 0])


@given(st.lists(st.integers(-1, 259) | st.integers(256, 259), min_size=1), st.text())
def test_joining_bytes_decodes_as_the_tokenizer_does(noise, text):
    ids = [*BYTES.encode([text])[0][1:], *noise]
    expected = BYTES.vocabulary.tokenizer.decode([own for own in ids if own >= 0], skip_special_tokens=True).strip()
    assert BYTES.texts(np.array([ids])) == [expected]
