"""Hub ids, against a stand-in for the two calls that regraft makes."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import tiny

import regraft
from regraft import RegraftError


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `remote` as org/name, and records what is downloaded."""
    remote, snapshot = tmp_path / "remote", tmp_path / "cache" / "models--org--name" / "snapshots" / "c0ffee"
    state = SimpleNamespace(remote=remote, downloaded=set(), offline=False)

    def model_info(repo, revision):
        if state.offline:
            raise huggingface_hub.errors.OfflineModeIsEnabled("offline mode is on")
        files = [path.relative_to(remote).as_posix() for path in remote.rglob("*") if path.is_file()]
        return SimpleNamespace(sha="c0ffee", siblings=[SimpleNamespace(rfilename=name) for name in files])

    def download(repo, name, revision):
        assert (repo, revision) == ("org/name", "c0ffee")
        state.downloaded.add(name)
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy2(remote / name, snapshot / name)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return state


def test_one_set_of_weights_is_downloaded(hub, tuned, out):
    needed = {path.name for path in tiny.save(tiny.build(), hub.remote, max_shard_size="30KB").iterdir()}
    (hub.remote / "onnx").mkdir()
    for name in ("pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "onnx/config.json", "README.md"):
        (hub.remote / name).touch()
    regraft.extract("org/name@v2", tuned, out)
    assert hub.downloaded == needed
    config = tiny.read_json(out / "adapter_config.json")
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/name", "c0ffee")


def test_a_path_inside_a_repository(hub):
    tiny.save(tiny.build(), hub.remote)
    tiny.save(tiny.build("gpt2"), hub.remote / "small")
    assert regraft.inspect("org/name:small").architecture == "GPT2LMHeadModel"
    assert regraft.inspect("org/name:small/model.safetensors").architecture == "GPT2LMHeadModel"
    assert all(name.startswith("small/") for name in hub.downloaded)
    with pytest.raises(RegraftError, match="has no file or folder 'large'"):
        regraft.inspect("org/name:large")


def test_offline_the_cache_serves(hub):
    tiny.save(tiny.build(), hub.remote)
    online = regraft.inspect("org/name")
    hub.offline = True
    assert regraft.inspect("org/name") == online
    with pytest.raises(RegraftError, match=r"org/other is not a local path.*offline mode is on"):
        regraft.inspect("org/other")


def test_a_local_path_wins(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save(tiny.build(), tmp_path / "org" / "name")
    assert regraft.inspect("org/name").architecture == "LlamaForCausalLM"
    assert not hub.downloaded
