"""Hub ids, through huggingface_hub and a Hub of our own."""

import pytest
from huggingface_hub import constants

import regraft
from regraft import RegraftError
from support import tiny
from support.hubs import COMMIT


def test_one_set_of_weights_is_downloaded(hub, tuned, out):
    needed = {path.name for path in tiny.save(tiny.build(), hub.remote, max_shard_size="30KB").iterdir()}
    (hub.remote / "onnx").mkdir()
    for name in ("pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "onnx/config.json", "README.md"):
        (hub.remote / name).write_text("{}")
    regraft.extract("org/name@v2", tuned, out)
    assert hub.downloaded == needed | {"README.md"}  # It states the licence.
    config = tiny.read_json(out / "adapter_config.json")
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/name", COMMIT)


def test_a_path_inside_a_repository(hub):
    tiny.save(tiny.build(), hub.remote)
    tiny.save(tiny.build("gpt2"), hub.remote / "small")
    assert regraft.inspect("org/name:small").architecture == "GPT2LMHeadModel"
    assert regraft.inspect("org/name:small/model.safetensors").architecture == "GPT2LMHeadModel"
    assert all(name.startswith("small/") for name in hub.downloaded)
    with pytest.raises(RegraftError, match="has no file or folder 'large'"):
        regraft.inspect("org/name:large")


@pytest.mark.parametrize("shard_size", ["30KB", "1GB"])
def test_inspect_downloads_no_weights(hub, shard_size):
    tiny.save(tiny.build(), hub.remote, max_shard_size=shard_size)
    assert regraft.inspect("org/name").tensors == regraft.inspect(hub.remote).tensors
    assert not any(name.endswith(".safetensors") for name in hub.downloaded)


def test_offline_the_cache_serves_the_revision_that_was_asked_for(hub, monkeypatch):
    tiny.save(tiny.build(), hub.remote)
    online = regraft.fingerprint("org/name@v2")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert regraft.fingerprint("org/name@v2") == regraft.fingerprint(f"org/name@{COMMIT}") == online
    for absent in ("org/name", "org/other"):
        with pytest.raises(RegraftError, match=f"{absent} is not a local path.*offline"):
            regraft.inspect(absent)


def test_what_the_hub_refuses_is_named(hub):
    tiny.save(tiny.build(), hub.remote)
    with pytest.raises(RegraftError, match="has no revision 'v3'"):
        regraft.inspect("org/name@v3")
    with pytest.raises(RegraftError, match="neither a local path nor a model on the Hub"):
        regraft.inspect("org/other")
    hub.gated = True
    with pytest.raises(RegraftError, match="is gated"):
        regraft.inspect("org/name")


@pytest.mark.parametrize("file", ["tokenizer.json", "model.safetensors"])
def test_a_broken_download_never_passes_for_the_model(hub, base, out, monkeypatch, file):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The library waits between its tries.
    tiny.save(tiny.tokenizer(), tiny.save(tiny.build(), hub.remote))
    hub.breaks_in = file
    with pytest.raises(RegraftError, match="broke off"):
        regraft.merge(["org/name", base], out)
    with monkeypatch.context() as patch, pytest.raises(RegraftError, match="holds no weights"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        regraft.merge(["org/name", base], out)
    hub.breaks_in = None
    regraft.merge(["org/name", base], out)
    assert (out / "tokenizer.json").read_bytes() == (hub.remote / "tokenizer.json").read_bytes()
    assert "- org/name" in (out / "README.md").read_text()
    assert regraft.merge(out / "regraft.json", out.with_name("again")).models[0] == f"org/name@{COMMIT}"


def test_a_local_path_wins(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save(tiny.build(), tmp_path / "org" / "name")
    assert regraft.inspect("org/name").architecture == "LlamaForCausalLM"
    assert not hub.downloaded
