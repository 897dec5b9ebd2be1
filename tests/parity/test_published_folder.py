"""What `quantize` writes beside the weights, in the programs of llama.cpp that read it."""

import pytest
from tokenizers import AddedToken

import regraft
from support import ggufs, tiny, vocabs
from support.fits import watch_splits
from support.llama_cpp import distance_in_llama_cpp, ids_in_llama_cpp, llama
from support.weights import WIDE

ROWS = [{"text": "".join(f" {word}" for word in (vocabs.OLD_WORDS * 2)[at : at + 32])} for at in range(24)]


@pytest.mark.parametrize("name", ["llama3", "qwen3-moe", "gpt2"])
def test_the_imatrix_is_llama_imatrixs_and_llama_quantize_takes_it(name, tmp_path, out, monkeypatch):
    sizes = WIDE | {"head_dim": 64, "moe_intermediate_size": 256, "initializer_range": 0.05}
    folder, splits = ggufs.save(ggufs.build(name, **sizes), tmp_path / "model"), watch_splits(monkeypatch)
    regraft.quantize(folder, out, to=["F32", "Q8_0"], text=ROWS, no_self=True)
    passages = [example.ids["input_ids"] for example in splits[0].fitting]
    (length,), whole = set(map(len, passages)), out / "model-F32.gguf"
    (tmp_path / "text").write_text("".join(map(vocabs.byte_level().decode, passages)))
    reading = ["-f", tmp_path / "text", "-c", length, "-b", length, "--parse-special", "--no-ppl", "-t", 1]
    llama("imatrix", "-m", whole, *reading, "-o", tmp_path / "theirs.gguf")
    ours, theirs = (ggufs.read(file)[2] for file in (out / "imatrix.gguf", tmp_path / "theirs.gguf"))
    assert ours.keys() >= {key for key in theirs if "ffn_gate_inp" not in key}  # A router is never rounded.
    for key in ours.keys() & theirs.keys():
        assert (ours[key].flatten() - theirs[key].flatten()).norm() < 0.03 * theirs[key].norm(), key
    # llama-quantize refuses this type for any tensor that the matrix does not cover.
    llama("quantize", "--imatrix", out / "imatrix.gguf", whole, tmp_path / "small.gguf", "IQ2_XXS", 1)
    assert "IQ2_XXS" in ggufs.read(tmp_path / "small.gguf")[1].values()


def test_a_split_file_computes_the_model(tmp_path, out):
    model = ggufs.build("llama3")
    result = regraft.quantize(ggufs.save(model, tmp_path / "model"), out, to="F32", name="big", shard_size="150KB")
    assert len(result.files[0].parts) == 3
    assert distance_in_llama_cpp(model, out / result.files[0].file, tmp_path) < 1e-3


@pytest.mark.parametrize(("strips", "name"), [(True, "merged"), (False, "distilled-from-phi3")])
def test_no_name_changes_the_tokens(strips, name, tmp_path, out):
    tokenizer = vocabs.byte_level(first=("<unk>", "<s>", "</s>", *["<|endoftext|>"] * strips), eos_token="</s>")
    tokenizer.add_tokens([AddedToken(token, rstrip=strips, special=True) for token in ("<|user|>", "<|end|>")])
    result = regraft.quantize(ggufs.save(ggufs.build("llama3"), tmp_path / name, tokenizer), out, to="F32", name=name)
    prompt = "<|user|>\n bal ban<|end|>\n"
    assert ids_in_llama_cpp(out / result.files[0].file, prompt, tmp_path) == tokenizer(prompt).input_ids


def test_llama_cpp_samples_as_the_model_asks(tmp_path, out):
    folder = ggufs.save(ggufs.build("llama3"), tmp_path / "model")
    tiny.edit_json(folder / "generation_config.json", do_sample=True, top_k=1, temperature=5.0)
    regraft.quantize(folder, out, to="F32")
    running = ["completion", "-m", out / "model.gguf", "-p", " bal", "-n", 8, "-t", 1, "-no-cnv"]

    def written(*options):
        """On a busy machine the program may exit before its logging thread has printed anything."""
        return next(filter(None, (llama(*running, *options) for _ in range(5))))

    assert written("--seed", 1) == written("--temp", 0) != written("--seed", 1, "--top-k", 40)
