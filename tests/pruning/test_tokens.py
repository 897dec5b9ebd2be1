"""`prune --vocabulary`, judged by stock transformers, tokenizers and SentencePiece."""

import io
import random

import pytest
import sentencepiece
import torch
import transformers as tf
from tokenizers import Tokenizer, models, processors

from regraft import RegraftError
from support import tiny, vocabs
from support.pruned import prune
from support.texts import saved

USED, OTHER = vocabs.WORDS[70:90], vocabs.WORDS[:20]
LINES = [" ".join(random.Random(seed).choices(USED, k=12)) for seed in range(40)]
TEXT = [{"text": line} for line in LINES]
ELSE = " ".join(vocabs.WORDS)


def trained_pieces(kind):
    proto, lines = io.BytesIO(), [" ".join(random.Random(seed).choices(vocabs.WORDS, k=20)) for seed in range(200)]
    sizes = {"vocab_size": 400, "byte_fallback": True} if kind == "bpe" else {"vocab_size": 120}
    settings = {"model_type": kind, "minloglevel": 2, "num_threads": 1, "hard_vocab_limit": False} | sizes
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=proto, **settings)
    return proto.getvalue()


def wordpiece():
    letters = sorted(set("".join(vocabs.WORDS)))
    tokenizer = vocabs.wordpiece([*vocabs.WORDS, *letters, *(f"##{letter}" for letter in letters if letter != "s")])
    tokenizer.add_special_tokens({"mask_token": "[MASK]"})
    tokenizer.backend_tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def unigram():
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained_pieces("unigram"))
    scored = [(pieces.id_to_piece(at), pieces.get_score(at)) for at in range(3, len(pieces))]
    special = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    return tf.XLMRobertaTokenizer(vocab=[*special, *scored, ("<mask>", 0.0)])


KINDS = {
    "byte-level": (lambda: vocabs.donors(vocabs.WORDS), "llama", {"padding": 5}),
    "tied": (lambda: vocabs.sentencepiece(vocabs.WORDS), "qwen2-tied", {"class_name": "LlamaForCausalLM"}),
    "wordpiece": (wordpiece, "bert", {}),
    "unigram": (unigram, "bert", {"class_name": "XLMRobertaModel"}),
    "encoder-decoder": (lambda: vocabs.byte_level(vocabs.WORDS), "bart", {"max_position_embeddings": 64}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_kept_text_splits_as_before_with_the_same_logits_and_other_text_round_trips(kind, tmp_path, out):
    tokenizer, family, settings = KINDS[kind]
    folder = vocabs.model_with(tokenizer(), tmp_path / "whole", family, **settings)
    old = tf.AutoTokenizer.from_pretrained(folder)
    result = prune(folder, out, vocabulary=len(old) - 60, text=TEXT)
    new = tf.AutoTokenizer.from_pretrained(out)
    assert len(new) == len(old) - 60 == tiny.read_json(out / "config.json")["vocab_size"]
    assert [new.tokenize(line) for line in LINES] == [old.tokenize(line) for line in LINES]
    assert Tokenizer.from_file(str(out / "tokenizer.json")).encode(LINES[0]).ids == new(LINES[0]).input_ids
    assert len(new(ELSE).input_ids) > len(old(ELSE).input_ids)
    assert new.decode(new(f"{ELSE} é✓").input_ids) == old.decode(old(f"{ELSE} é✓").input_ids)

    with torch.no_grad():
        wanted = tiny.load(folder)(old(LINES[0], return_tensors="pt").input_ids)[0]
        given = tiny.load(out)(new(LINES[0], return_tensors="pt").input_ids)[0]
    rows = old.convert_tokens_to_ids(new.convert_ids_to_tokens(range(len(new))))
    torch.testing.assert_close(given, wanted if kind == "unigram" else wanted[..., rows])
    assert result.fit.final.name == "vocabulary"


def test_every_stored_id_follows_and_the_template_keeps_its_words(tmp_path, out):
    tokenizer = vocabs.donors(vocabs.WORDS)
    tokenizer.chat_template = f" {OTHER[7]}{vocabs.TEMPLATE}"
    folder = vocabs.model_with(tokenizer, tmp_path / "whole")
    tokenizer.backend_tokenizer.model.save(str(folder))
    ids = tokenizer.get_vocab()
    stops, banned = [ids["<|end|>"], ids["<|turn|>"]], ids[f"Ġ{OTHER[3]}"]
    tiny.edit_json(folder / "generation_config.json", eos_token_id=stops, bad_words_ids=[[banned]])
    listed = {str(ids[token]): {"content": token, "special": True} for token in ("<|begin|>", "<|turn|>")}
    tiny.edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed)
    prune(folder, out, vocabulary=300, text=TEXT)

    new, generation = tf.AutoTokenizer.from_pretrained(out), tf.GenerationConfig.from_pretrained(out)
    spelled = new.convert_ids_to_tokens
    assert spelled([*generation.eos_token_id, *generation.bad_words_ids[0]]) == ["<|end|>", "<|turn|>", f"Ġ{OTHER[3]}"]
    assert spelled([tiny.load(out).config.bos_token_id, new("a").input_ids[0]]) == ["<|begin|>"] * 2
    added = tiny.read_json(out / "tokenizer_config.json")["added_tokens_decoder"]
    assert spelled(list(map(int, added))) == ["<|begin|>", "<|turn|>"]
    assert new.tokenize(f" {OTHER[7]}") == [f"Ġ{OTHER[7]}"]
    plain = models.BPE.from_file(str(out / "vocab.json"), str(out / "merges.txt"))
    for word in vocabs.WORDS:
        assert [token.id for token in plain.tokenize(f"Ġ{word}")] == new(f" {word}").input_ids[1:]


def test_a_sentencepiece_model_is_cut_too(tmp_path, out):
    (folder := tmp_path / "whole").mkdir()
    (folder / "tokenizer.model").write_bytes(trained_pieces("bpe"))
    vocabs.model_with(tf.LlamaTokenizer.from_pretrained(folder), folder)
    prune(folder, out, vocabulary=340, text=TEXT)
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(out / "tokenizer.model"))
    new = tf.AutoTokenizer.from_pretrained(out)
    assert len(pieces) == 340
    for line in (LINES[0], ELSE, "é✓"):
        assert pieces.encode(line) == new(line, add_special_tokens=False).input_ids


def test_the_figures_are_of_text_that_the_choice_did_not_see(tmp_path, out):
    """Each passage has a word of its own. All of those are kept, and yet new text of the kind would be longer."""
    folder = vocabs.model_with(vocabs.byte_level(vocabs.WORDS), tmp_path / "whole")
    lines = [f"{line} {word}" for line, word in zip(LINES, vocabs.WORDS[::3], strict=True)]
    old = tf.AutoTokenizer.from_pretrained(folder)
    result = prune(folder, out, vocabulary=len(old) - 64, text=[{"text": line} for line in lines])
    new = tf.AutoTokenizer.from_pretrained(out)
    assert [new.tokenize(line) for line in lines] == [old.tokenize(line) for line in lines]
    assert result.vocabulary.lengthening[0].tokens > 0


def test_the_general_figures_are_those_of_stock_transformers(tmp_path, out, monkeypatch):
    folder = vocabs.model_with(vocabs.byte_level(vocabs.WORDS), tmp_path / "whole", initializer_range=0.2)
    line, general = f"{USED[0]} {OTHER[0]} {OTHER[9]} {USED[1]} {OTHER[5]}", tmp_path / "general.txt"
    general.write_text(line)
    monkeypatch.setattr("regraft.pruning.general.files", lambda _: tmp_path)
    monkeypatch.setattr("regraft.pruning.token_search.Tokens._likeness", lambda _, counts: 1e3 * (counts > 0))
    result = prune(folder, out, vocabulary=290, text=TEXT)

    sides = []
    for one in (folder, out):
        tokenizer = tf.AutoTokenizer.from_pretrained(one)
        encoded = tokenizer(line, return_offsets_mapping=True)
        with torch.no_grad():
            logits = tiny.load(one)(torch.tensor([[1, *encoded.input_ids[:-1]]])).logits[0].log_softmax(-1)
        starts = [start for start, _ in encoded.offset_mapping]
        loss = -logits[range(len(starts)), encoded.input_ids].sum()
        sides.append((tokenizer, dict(zip(starts, logits, strict=True)), loss))
    (old, wanted, before), (new, given, after) = sides
    spellings = [old.decode([token]) if token > 258 else None for token in range(len(old))]
    firsts = torch.tensor([new(word).input_ids[0] if word else token for token, word in enumerate(spellings)])
    pooled = {at: torch.zeros(len(new)).index_add(0, firsts, row.exp()) for at, row in wanted.items()}
    terms = [(chances * (chances.log() - given[at])).sum() for at, chances in pooled.items()]
    assert result.fit.final.scores[-1].divergence == pytest.approx(float(sum(terms) / len(terms)), rel=1e-3)
    assert result.vocabulary.lengthening[-1].tokens == pytest.approx((1 + len(given)) / (1 + len(wanted)) - 1)
    assert result.vocabulary.lengthening[-1].bits == pytest.approx(float(after / before - 1), rel=1e-3)


def test_too_few_tokens_to_spell_any_text_are_refused(tmp_path, out):
    with pytest.raises(RegraftError, match=r"needs 259 of them.*Keep 259 to 3\d\d"):
        prune(vocabs.model_with(vocabs.byte_level(), tmp_path / "bytes"), out, vocabulary=100)
    with pytest.raises(RegraftError, match="Keep all 64"):
        prune(saved(tiny.build(), tmp_path / "words"), out, vocabulary=60)


def test_a_class_that_reads_more_than_a_row_into_an_id_is_refused(tmp_path, out):
    """RoBERTa counts its positions from the pad token's id, which here would move."""
    tokenizer = vocabs.byte_level(vocabs.WORDS, ("<s>", "</s>"), ("<pad>",))
    settings = {"class_name": "RobertaModel", "max_position_embeddings": 512}
    with pytest.raises(RegraftError, match="gives other outputs for the same tokens"):
        prune(vocabs.model_with(tokenizer, tmp_path / "whole", "bert", **settings), out, vocabulary=300, text=TEXT)
