"""The side files of a model are those that a loader reads, those that they name, and the licences."""

import json
import re
from pathlib import Path

import pytest
import transformers as tf

import regraft
from regraft.checkpoint import allowlist
from support import tiny


def chosen(folder, files, parts=()):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return set(allowlist.choose(list(files), parts, folder.joinpath))


def test_every_vocabulary_that_transformers_reads_is_taken():
    sources = (file.read_text() for file in Path(tf.__file__).parent.glob("models/*/tokenization_*.py"))
    tables = [table for source in sources for table in re.findall(r"VOCAB_FILES_NAMES = \{(.*?)\}", source, re.DOTALL)]
    names = {name for table in tables for name in re.findall(r':\s*"([^"]+)"', table)}
    assert len(names) > 20
    assert [name for name in names if not allowlist.is_loaded(name)] == []


def test_what_the_models_own_files_name(tmp_path):
    code = "from .parts.rope import x\nfrom . import (\n    norms,\n)\n"
    code += "import helper, os\nopen('ranks.txt'), 'hf_token.txt'"
    taken = {
        "config.json": {"auto_map": {"AutoModel": "modeling_x.X"}, "stats": "mean.npy", "task": "run"}
        | {"train_file": "a.json", "examples": "train.json", "other": "../outside.json"},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["org/name--tokenization_x.X", None]}},
        "modules.json": [{"type": "custom_st.Transformer", "path": ""}],
        "modeling_x.py": code,
        "parts/rope.py": "from ..shared import y",
    }
    taken |= dict.fromkeys(("parts/__init__.py", "shared.py", "norms.py", "helper.py", "ranks.txt", "mean.npy"), "")
    taken |= dict.fromkeys(("tokenization_x.py", "custom_st.py", "custom_generate/generate.py"), "")
    left = dict.fromkeys(("run.py", "a.json", "train.json", "hf_token.txt", "parts/notes.py", "other.npy"), "")
    assert chosen(tmp_path, taken | left) == taken.keys()


def test_an_adapters_settings_are_those_in_its_receipt(tmp_path):
    listed = dict.fromkeys(("whitening/mean.npy", "wandb_config.json", "hf_token.txt"), "")
    files = {"regraft_adapter.json": {}, "regraft.json": {"files": listed}, "other.npy": ""} | listed
    assert chosen(tmp_path, files) == {"regraft_adapter.json", "whitening/mean.npy"}


def test_a_pipelines_folders_and_code(tmp_path):
    taken = {"model_index.json": {"unet": ["my_unet", "MyUNet"], "noiser": ["diffusers", "DDPMScheduler"]}}
    taken |= dict.fromkeys(("unet/my_unet.py", "noiser/scheduler_config.json", "tokenizer_2/vocab.json"), "")
    left = dict.fromkeys(("unet/notes.txt", "samples/config.json", "prompts.txt"), "")
    assert chosen(tmp_path, taken | left) == taken.keys()


@pytest.mark.parametrize(
    ("name", "is_licence"),
    [
        *((name, True) for name in ("LICENSE", "license.md", "LICENSE-MODEL", "Notice.txt", "USE_POLICY.md")),
        *((name, True) for name in ("MODEL_LICENSE", "LICENSE.APACHE", "LICENSES/MIT.txt", "THIRD_PARTY_NOTICES.md")),
        *((name, False) for name in ("license_key.txt", "licenses.csv", "private/LICENSE", "unlicensed.txt")),
    ],
)
def test_licences(name, is_licence):
    assert allowlist.is_licence(name) == is_licence


def test_a_model_with_its_own_code_still_loads(base, adapter, out):
    (base / "modeling_own.py").write_text("from .layers import Base\nclass Own(Base):\n    pass\n")
    (base / "layers.py").write_text("from transformers import LlamaForCausalLM as Base\n")
    (base / "upload.py").write_text("")
    tiny.edit_json(base / "config.json", auto_map={"AutoModelForCausalLM": "modeling_own.Own"})
    assert "upload.py" in regraft.apply(base, adapter, out).notes[-1]
    assert sorted(path.name for path in out.glob("*.py")) == ["layers.py", "modeling_own.py"]
    assert type(tf.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)).__name__ == "Own"
