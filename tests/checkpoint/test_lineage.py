"""Cards and GGUF headers carry their parents' licences and lineage. huggingface_hub reads the cards."""

import shutil

import pytest
from huggingface_hub import ModelCard

import regraft
from support import ggufs, tiny, vocabs

LLAMA = {"license": "other", "license_name": "llama-terms", "license_link": "LICENSE.txt"}


def stating(folder, **metadata):
    lines = "".join(f"{key}: {value}\n" for key, value in metadata.items())
    (folder / "README.md").write_text(f"\ufeff---\n{lines}---\nAbout my patients.".replace("\n", "\r\n"))
    return folder


def card_in(folder):
    card = ModelCard.load(folder / "README.md")
    assert folder.name == "bound" or "patients" not in card.content  # Only `bind` passes on the user's own card.
    return card.text.strip().splitlines()[0], card.data.to_dict()


@pytest.fixture
def published_base(hub):
    stating(ggufs.save(ggufs.build("llama3"), hub.remote), **LLAMA, language="[en, de]", datasets="[private/notes]")
    return "org/name"


@pytest.fixture
def lora(tmp_path):
    trained = tiny.with_lora(ggufs.build("llama3"), target_modules=["q_proj"])
    return stating(tiny.save(trained, tmp_path / "sql"), license="mit", base_model="/home/alice/base")


def test_a_quantized_model(published_base, tmp_path, out):
    regraft.quantize(published_base, out, to="Q8_0")
    title, metadata = card_in(out)
    assert title == "# name GGUF"
    assert metadata == {
        **LLAMA,
        "license_link": "https://huggingface.co/org/name/blob/main/LICENSE.txt",
        "base_model": ["org/name"],
        "base_model_relation": "quantized",
        "language": ["en", "de"],
        "pipeline_tag": "text-generation",
        "library_name": "gguf",
        "tags": ["gguf", "regraft"],
    }
    fields = ggufs.read(out)[0]
    assert [fields[f"general.{key}"] for key in ("name", "license.name", "base_model.0.repo_url")] == [
        *("name", "llama-terms", "https://huggingface.co/org/name")
    ]
    regraft.quantize(shutil.copy(out / "model.gguf", tmp_path), tmp_path / "again", to="Q4_0")
    assert card_in(tmp_path / "again")[1] == metadata


def test_a_model_with_an_adapter_is_a_fine_tune_under_both_licences(published_base, lora, tmp_path, out):
    regraft.apply(published_base, lora, tmp_path / "merged")
    for model in (f"{published_base}+{lora}", tmp_path / "merged"):
        regraft.quantize(model, out, to="fp8", overwrite=True)
        metadata = card_in(out)[1]
        assert (metadata["base_model"], metadata["base_model_relation"]) == (["org/name"], "finetune")
        assert (metadata["license"], metadata["license_name"]) == (["other", "mit"], "llama-terms")
    assert card_in(tmp_path / "merged")[0] == "# name + sql"


def test_merges_and_mixtures(tmp_path, out):
    base, sql, chat = (
        tiny.save(tiny.disturb(tiny.build(), "mlp", seed=len(name)), tmp_path / name)
        for name in ("Small-1B", "sql", "chat")
    )
    stating(base, license="apache-2.0", base_model="org/first")
    stating(sql, license="mit", base_model="org/second")
    regraft.merge([sql, chat], out, base=base, method="task_arithmetic")
    title, metadata = card_in(out)
    assert title == "# Small-1B: a merge of sql and chat"
    assert (sorted(metadata["license"]), metadata["base_model_relation"]) == (["apache-2.0", "mit"], "merge")
    experts = [{"source_model": one} for one in (sql, chat)]
    regraft.moe({"base_model": base, "gate_mode": "random", "experts": experts}, tmp_path / "mixture")
    assert card_in(tmp_path / "mixture")[0] == "# Small-1B: a mixture of sql and chat"
    assert sorted(card_in(tmp_path / "mixture")[1]["license"]) == ["apache-2.0", "mit"]


def test_adapters(published_base, lora, tmp_path, out):
    tuned = stating(ggufs.save(tiny.plant(ggufs.build("llama3"), "q_proj"), tmp_path / "poet"), license="cc-by-4.0")
    regraft.extract(published_base, tuned, out)
    title, metadata = card_in(out)
    assert (title, metadata["license"]) == ("# poet: an adapter for name", ["other", "cc-by-4.0"])
    assert (metadata["base_model"], metadata["base_model_relation"]) == (["org/name"], "adapter")
    regraft.adapter_resize(out, tmp_path / "smaller", rank=1)
    assert card_in(tmp_path / "smaller")[1] == metadata
    regraft.adapter_bind(published_base, stating(lora, library_name="peft"), tmp_path / "bound")
    assert card_in(tmp_path / "bound")[1]["license_name"] == "llama-terms"


@pytest.mark.parametrize("metadata", [{"license": "[{a: b}]", "base_model": "/home/alice/x"}, {"license": "[[["}])
def test_what_is_no_licence_or_id_is_left_out(metadata, tmp_path, out):
    regraft.quantize(stating(ggufs.save(ggufs.build("llama3"), tmp_path / "final"), **metadata), out, to="Q8_0")
    title, written = card_in(out)
    assert (title, written.keys() & {"license", "base_model"}) == ("# Llama 95K GGUF", set())


def test_a_card_that_was_edited_is_kept(tmp_path, out):
    model = ggufs.save(ggufs.build("llama3"), tmp_path / "model")
    regraft.quantize(model, out, to="Q8_0")
    (out / "README.md").write_text("Mine.")
    for to in ("Q4_0", "Q5_0"):
        regraft.quantize(model, out, to=to, overwrite=True)
        assert (out / "README.md").read_text() == "Mine."


@pytest.mark.parametrize("strips", [False, True])
def test_llama_cpp_finds_phi3_in_the_name_only_if_the_tokenizer_strips(strips, tmp_path):
    special = ("<unk>", "<s>", "</s>", "<|endoftext|>", "<|user|>")
    folder = ggufs.save(
        ggufs.build("llama3"), tmp_path / "from-phi3", vocabs.byte_level(first=special, eos_token="</s>")
    )
    added = tiny.read_json(folder / "tokenizer.json")["added_tokens"]
    tiny.edit_json(folder / "tokenizer.json", added_tokens=[token | {"rstrip": strips} for token in added])
    for number, name in enumerate((None, "merged", "Phi-3-modern-bert")):
        result = regraft.quantize(folder, tmp_path / str(number), to="Q8_0", name=name)
        stated = ggufs.read(tmp_path / str(number) / result.files[0].file)[0]["general.name"].lower()
        assert ("phi-3" in stated or "phi3" in stated, "modern-bert" in stated) == (strips, False)
