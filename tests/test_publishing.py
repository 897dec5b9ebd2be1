"""An output can be published as it is: it holds none of the user's text, paths or other files."""

import json
import shutil
import socket
from contextlib import chdir
from pathlib import Path

import pytest
import transformers as tf
import yaml
from safetensors import safe_open

import regraft
from regraft import RegraftError
from regraft.formats.local_paths import PublicNames, public_config
from regraft.formats.receipt import read_receipt
from regraft.formats.whereabouts import recall
from regraft.options import COMMANDS
from support import FROZEN, classifiers, diffusing, ggufs, saes, tiny, vocabs
from support.cli import run

USER, SECRET = "alice smith", "zyzzyva"
TOKEN = "hf_" + "Q" * 34
OTHER_FILES = (
    *("hf_token.txt", "private/account.json", "private/config.json", "train.json", "run.sh", ".env"),
    *("train.py", "wandb_config.json", "patients.pkl", "license_key.txt", "params.json"),
)


def with_secrets(folder):
    for name in OTHER_FILES:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps({"secret": SECRET}))
    (folder / "LICENSE").write_text("The licence.")
    for name in ("config.json", "tokenizer_config.json"):
        if (folder / name).exists():
            tiny.edit_json(folder / name, _name_or_path=f"/nfs/{USER}/run", train_file="train.json")
    if (folder / "tokenizer_config.json").exists():
        tiny.edit_json(folder / "tokenizer_config.json", token=TOKEN, special_tokens_map_file=f"/nfs/{USER}/map.json")
    return folder


def language_model(seed=None):
    model = ggufs.build("llama", attention_bias=False, mlp_bias=False)
    return model if seed is None else tiny.plant(model, "proj", seed=seed)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Every command's inputs, in a folder that has the user's name."""
    home = tmp_path_factory.mktemp("publishing") / USER
    for seed, name in ((None, "base"), (1, "one/final"), (2, "two/final")):
        with_secrets(ggufs.save(language_model(seed), home / name))
    for seed, name in enumerate(("lora", "other-lora")):
        lora = tiny.with_lora(tiny.load(home / "base"), target_modules=["q_proj", "up_proj"], seed=seed)
        with_secrets(tiny.save(lora, home / name))
    for seed, name in enumerate(("judge", "other-judge")):
        with_secrets(classifiers.classifier(home / name, seed=seed))
    with_secrets(vocabs.model_with(vocabs.donors(), home / "donor"))
    with_secrets(saes.model_in(home / "small"))
    saes.saelens(home / "sae", metadata={"model_name": f"/nfs/{USER}/small"})
    tiny.write_rows(home / "corpus.jsonl", tiny.sentences(20))
    for name in ("patients", "notes"):
        tiny.write_rows(home / f"{name}.jsonl", [f"{SECRET} {name} {row} {SECRET}" for row in range(24)])
    labels = [row % 3 for row in range(60)]
    classifiers.labelled(home / "labelled.jsonl", labels, [f"{text} {SECRET}" for text in classifiers.TEXTS])
    tiny.write_rows(home / "logits.jsonl", [{"logits": [0.5, 0], "label": row % 2, "id": SECRET} for row in range(30)])
    (home / "tokens.txt").write_text("<tool>\n")
    (home / "recipe.yaml").write_text(
        f"# For {SECRET}.\nmerge_method: task_arithmetic\nbase_model: {home}/base\nabout: {SECRET}\nmodels:\n"
        f"- {{model: one/final, text: {home}/patients.jsonl, parameters: {{weight: 0.5, for: {SECRET}}}}}\n"
        f"- {{model: {home}/two/final, text: notes.jsonl, parameters: {{weight: 0.5}}}}  # {SECRET}\n"
    )
    experts = [
        {"source_model": f"{home}/{name}/final", "positive_prompts": [f"{name} {SECRET}"], "text": f"{home}/x/{name}"}
        for name in ("one", "two")
    ]
    (home / "moe.yaml").write_text(yaml.safe_dump({"base_model": "base", "gate_mode": "hidden", "experts": experts}))
    run("sae", "scan", home / "small", home / "sae", "--text", home / "corpus.jsonl", "-o", home / "scan")
    return home


FEW_TOKENS = "--max-tokens 600"
WRITERS = [
    "merge ~/one/final ~/two/final ~/base+~/lora --files-from ~/base",
    f"merge ~/recipe.yaml --lenient --fit recipe --trials 2 --base-text none {FEW_TOKENS}",
    "moe ~/moe.yaml",
    "apply ~/base ~/lora",
    f"extract ~/base ~/one/final --rank 1 --text ~/patients.jsonl {FEW_TOKENS}",
    "adapter bind ~/base ~/lora",
    "adapter combine ~/lora ~/other-lora",
    "adapter resize ~/lora --rank 2",
    "adapter convert ~/base ~/lora --to gguf",
    f"prune ~/base --layers 1 --text ~/patients.jsonl {FEW_TOKENS}",
    "quantize ~/base --to fp8",
    f"quantize ~/base --to Q4_0 --text ~/patients.jsonl {FEW_TOKENS}",
    f"transplant ~/base ~/donor --method mean --force --text ~/patients.jsonl {FEW_TOKENS}",
    "transplant ~/base --add-tokens ~/tokens.txt --force",
    "calibrate ~/judge --data ~/labelled.jsonl",
    "calibrate --logits ~/logits.jsonl",
    "soup ~/judge ~/other-judge --data ~/labelled.jsonl --weights 1,1",
    "sae scan ~/small ~/sae --text ~/corpus.jsonl --maemm",
    "sae bank ~/sae ~/scan --tokenizer ~/small",
]


def leaks(folder):
    """Each file that holds something private, with what that is."""
    private = (USER, "pytest-of", SECRET, TOKEN, "hf_token", "account.json", "run.sh", f'"{socket.gethostname()}')
    found = []
    for path in filter(Path.is_file, folder.rglob("*")):
        content = path.read_bytes()
        if path.name == "adapter_config.json":
            content = json.dumps(json.loads(content) | {"base_model_name_or_path": None}).encode()
        found += [(path.name, word) for word in private if word.encode() in content]
    return found + [(name, "copied") for name in OTHER_FILES if (folder / name).exists()]


@pytest.mark.parametrize("line", WRITERS)
def test_nothing_private_leaves_and_the_size_is_the_folders(line, home, out):
    printed = run(*(word.replace("~", str(home)) for word in line.split()), "-o", out)
    run("report", out)
    assert leaks(out) == []
    verified = regraft.verify(out)
    assert verified.ok
    if not line.startswith("sae scan"):  # Its size is that of one file, and is labelled so.
        assert tiny.read_json(out / "regraft.json")["result"].get("size", verified.size) == verified.size
    if not line.startswith(("calibrate --logits", "sae bank")):  # Those read no weights of a model.
        assert [path.read_text() for path in out.glob("LICENSE*")] == ["The licence."]
    if line.startswith(("merge", "apply", "quantize")):
        assert [name for name in OTHER_FILES if name.partition("/")[0] not in printed.stderr] == []


def test_every_command_that_writes_a_folder_is_tried():
    writers = {name for name, command in COMMANDS.items() if "overwrite" in str(list(command.parameters))}
    assert len(writers) > 10
    assert [name for name in writers if not any(line.startswith(name.replace("_", " ")) for line in WRITERS)] == []


def test_what_training_writes(home, out, tmp_path):
    model = tiny.with_lora(tiny.load(home / "base"), target_modules=["q_proj"], task_type="CAUSAL_LM")
    regraft.AdapterRecord.capture(model).save(tmp_path / "record")
    assert leaks(tmp_path / "record") == []
    rows = [{"input_ids": ids, "labels": ids} for ids in tiny.IDS["input_ids"]]
    arguments = tf.TrainingArguments(out, max_steps=1, use_cpu=True, report_to="none", disable_tqdm=True)
    tf.Trainer(model, arguments, train_dataset=rows, callbacks=[regraft.BindingCallback()]).train()
    assert regraft.adapter_check(home / "base", out / "checkpoint-1").bound
    assert {name for name, _ in leaks(out)} <= {"README.md", "training_args.bin"}  # The Trainer writes those.


def test_a_page_shows_text_only_outside_an_output(home, out, tmp_path):
    result = regraft.extract(home / "base", home / "one/final", out, rank=1)
    compared = regraft.compare(home / "base", home / "one/final", text=home / "patients.jsonl", max_tokens=300)
    for shown in (result, compared):
        regraft.report(shown, out / f"pages/{shown.command}.html")
    assert leaks(out) == []
    regraft.report(compared, tmp_path / "pages/compare.html")
    assert leaks(tmp_path / "pages") == [("compare.html", SECRET)]


def test_a_header_loses_captions_and_paths(tmp_path, out):
    header = {"ss_tag_frequency": SECRET, "ss_sd_model_name": f"/nfs/{USER}/sd.ckpt", "ss_output_name": "style"}
    lora = diffusing.saved(
        diffusing.lora("lora_unet_mid_block_proj_in", (8, 8), 4), tmp_path / "a.safetensors", **header
    )
    with safe_open(out / regraft.adapter_resize(lora, out, rank=2).file, "pt") as written:
        assert (written.metadata()["ss_sd_model_name"], written.metadata()["ss_output_name"]) == ("sd.ckpt", "style")
    assert leaks(out) == []


def test_each_licence_is_kept_once(base, tuned, adapter, out):
    for folder, text in ((base, "MIT"), (tuned, "Llama"), (adapter, "MIT")):
        (folder / "LICENSE.txt").write_text(text)
    (tuned / "USE_POLICY.md").write_text("Policy")
    result = regraft.merge([base, tuned, f"{base}+{adapter}"], out)
    texts = {path.name: path.read_text() for path in out.glob("[LU]*")}
    assert texts == {"LICENSE.txt": "MIT", "LICENSE-2.txt": "Llama", "USE_POLICY.md": "Policy"}
    assert result.size == sum(path.stat().st_size for path in out.iterdir() if path.name != "regraft.json")


def test_a_path_that_the_model_loads_from_is_named(base, adapter, out):
    tiny.edit_json(base / "config.json", mm_vision_tower="/nfs/alice/clip")
    assert "mm_vision_tower" in regraft.apply(base, adapter, out).warnings[-1]
    assert tiny.read_json(out / "config.json")["mm_vision_tower"] == "clip"
    assert not regraft.diff(base, out).sides.changed


class TestRepeating:
    @pytest.fixture
    def models(self, tmp_path):
        """Their last parts are the same, or would be no text in YAML."""
        names = ("x/one/final", "x/two/final", "x/500")
        return [tiny.save(tiny.build(seed=seed), tmp_path / name) for seed, name in enumerate(names)]

    def test_the_inputs_are_found_from_anywhere(self, models, out, tmp_path):
        regraft.merge(models, out, weights=[1, 2, 3], files_from=models[1])
        sources = [one["source"] for one in tiny.read_json(out / "regraft.json")["inputs"]]
        assert sources == ["final", "final-2", "./500"]
        moved = shutil.copytree(out, tmp_path / "far/away")
        with chdir(models[1].parent):  # From here, `final` is the wrong one.
            for folder in (moved, tmp_path / "again"):
                regraft.merge(folder / "regraft.json", again := tmp_path / f"again{'' if folder == moved else 2}")
                tiny.assert_same_bits(again, out)
                assert str(tmp_path) not in (again / "regraft.json").read_text()

    @pytest.mark.parametrize("is_absolute", [False, True])
    def test_paths_beside_a_recipe_stay_as_typed(self, is_absolute, models, out, tmp_path):
        entries = [{"model": f"{name}/final", "parameters": {"weight": 1}} for name in ("one", "two")]
        (tmp_path / "x/r.yaml").write_text(yaml.safe_dump({"merge_method": "linear", "models": entries}))
        with chdir(tmp_path):
            regraft.merge(tmp_path / "x/r.yaml" if is_absolute else "x/r.yaml", tmp_path / "far/away")
        assert "- `one/final`\n- `two/final`" in (tmp_path / "far/away/README.md").read_text()
        regraft.merge(tmp_path / "far/away/regraft.json", out)
        tiny.assert_same_bits(out, tmp_path / "far/away")

    def test_on_another_machine_they_are_looked_for_beside_the_output(self, models, out, tmp_path, monkeypatch):
        regraft.merge(models[1:], out)
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other state"))
        with pytest.raises(RegraftError, match=r"names final, which is .* on another machine"):
            regraft.merge(out / "regraft.json", tmp_path / "again")
        for model in models[1:]:
            model.rename(tmp_path / model.name)
        regraft.merge(out / "regraft.json", tmp_path / "again")
        tiny.assert_same_bits(tmp_path / "again", out)

    def test_a_folder_called_base_is_not_taken_for_the_base(self, home, out, tmp_path):
        entries = [{"model": home / f"{name}/final", "parameters": {"weight": 1}} for name in ("one", "two")]
        regraft.merge({"merge_method": "linear", "models": entries, "tokenizer_source": home / "base"}, out)
        regraft.merge(out / "regraft.json", tmp_path / "again")
        first, second = (read_receipt(folder, "") for folder in (out, tmp_path / "again"))
        assert [one.source for one in second.inputs[:-1]] == [one.source for one in first.inputs]

    def test_a_state_folder_that_cannot_be_written_costs_no_output(self, models, out, monkeypatch):
        monkeypatch.setenv("XDG_STATE_HOME", str(models[0] / "config.json"))
        assert "could not be noted" in regraft.merge(models, out).notes[-1]
        assert regraft.verify(out).ok

    def test_whereabouts_of_version_1(self, monkeypatch):
        monkeypatch.setenv("XDG_STATE_HOME", str(FROZEN / "v1/state"))
        whereabouts = recall(read_receipt(FROZEN / "v2/merged", ""))
        assert (whereabouts.working_folder, whereabouts.places) == ("/project", {"a": "/models/a"})


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/home/alice/runs/best/", "best"),
        ("~/runs/best", "best"),
        (r"C:\Users\Alice Smith\best", "best"),
        ("/home/alice/base+/home/alice/lora", "base+lora"),
        ("../runs/best", "../runs/best"),
        ("/cache/models--org--name/snapshots/0123", "org/name"),
        ("/cache/models--org--name/snapshots/0123/unet", "org/name:unet"),
        ("/home/alice/model--modeling_x.XModel", "modeling_x.XModel"),
    ],
)
def test_a_path_in_a_config(path, name):
    assert public_config({"text_config": {"_name_or_path": path}}) == {"text_config": {"_name_or_path": name}}


def test_what_only_looks_like_a_path_is_left():
    config = {"id2label": {"0": "/m/09x0r"}, "eos_token": "/x/y", "mode": "/no_think", "url": "https://a.b/home/c"}
    config["pattern"] = r"\w+\s\d"
    assert public_config(config) == config
    prose = "POST /v1/chat/completions, as https://a.b/home/c and a/home/b say. </s></s> [A link](/org/name)."
    assert PublicNames({}).in_prose(f"{prose} From /nfs/Alice Smith/run.") == f"{prose} From run."
    template = "chat_template: Save to /mnt/data/files.\nmodel: "
    assert PublicNames({"/mnt/a": "/mnt/a"}).in_json(f"{template}/mnt/a+/mnt/ab") == f"{template}a+/mnt/ab"
