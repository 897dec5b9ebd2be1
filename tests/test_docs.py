"""The manual's commands run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

import regraft
from support import ROOT, diffusing, ggufs, saes, tiny
from support.cli import run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def make_skills(base):
    for seed, name in enumerate(("sql", "json", "chat")):
        tiny.save(tiny.tokenizer(), tiny.save(tiny.disturb(tiny.load(base), seed=seed), Path(name)))
        tiny.write_rows(Path(f"{name}.jsonl"), [{"text": text} for text in tiny.sentences(16, seed=seed)])


def make_gguf_inputs(base, tuned):
    """llama.cpp needs a real kind of tokenizer."""
    ggufs.save(ggufs.build("qwen3"), base)
    ggufs.save(tiny.plant(ggufs.build("qwen3"), "q_proj", "v_proj"), tuned)
    tiny.save(tiny.with_lora(ggufs.build("qwen3"), target_modules=["q_proj"]), Path("lora"))
    tiny.write_rows(Path("chats.jsonl"), [{"text": text} for text in tiny.sentences(16)])
    regraft.quantize(base, "of-base", to="Q8_0")
    Path("of-base/model.gguf").rename("base.gguf")


def make_diffusion_inputs():
    pipeline = diffusing.pipeline()
    pipeline.save_pretrained("pipeline")
    for seed, name in enumerate(("style", "detail")):
        diffusing.kohya(Path(f"{name}.safetensors"), pipeline, seed=seed)
    regraft.apply("pipeline", "style.safetensors", "finetune")


@every_page
def test_commands(page, base, tuned, adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save(tiny.tokenizer(), base)
    adapter.rename("lora")
    make_skills(base)
    if page.name in ("quantize.md", "gguf.md"):
        make_gguf_inputs(base, tuned)
    if page.name == "diffusion.md":
        make_diffusion_inputs()
    tiny.save(tiny.tokenizer(80), tiny.save(tiny.build(vocab_size=80), tmp_path / "donor"))
    Path("tokens.txt").write_text("<tool>\n")
    for recipe in re.findall(r"```yaml\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        named = re.match(r"# (\S+\.yaml)", recipe)
        Path(named[1] if named else "recipe.yaml").write_text(recipe)
    saes.manual_inputs(tmp_path)
    for seed, name in enumerate(("classifier", "run1", "run2") if page.name in ("README.md", "calibrate.md") else ()):
        tiny.save(tiny.tokenizer(), tiny.save(tiny.disturb(tiny.build("bert-classifier"), seed=seed), tmp_path / name))
    rows = (f"{text},{at % 2}\n" for at, text in enumerate(tiny.sentences(40)))
    Path("held_out.csv").write_text("text,label\n" + "".join(rows))
    tiny.write_rows(Path("logits.jsonl"), [{"logits": [2.0, -1.0], "label": int(at > 30)} for at in range(40)])
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    lines = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    commands = [line[1:] for line in lines if line[:1] == ["regraft"]]
    if not any(command[0] == "extract" for command in commands):
        run("extract", "base", "tuned", "-o", "adapter")
    for command in commands:
        if page.name == "README.md" and command[0] == "quantize":  # Its model's tokenizer is none that llama.cpp has.
            command[command.index("--to") + 1] = "fp8"
        assert run(*command, *(["--max-tokens", "400"] if "self" in command else [])).stdout


def test_the_api_page_names_all_that_is_public():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in regraft.__all__ if f"`{name}" not in page] == []


def example(number):
    codes = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), re.DOTALL)
    exec(codes[number], names := {"__name__": "example"})
    return names


def test_the_example_of_a_step_and_a_form(base, tmp_path):
    model = tiny.plant(tiny.build(), "down_proj", size=0.1)
    model.model.norm.weight.data *= 2
    teacher = tiny.save(tiny.tokenizer(), tiny.save(model, tmp_path / "teacher"))
    fitted = example(1)["imitate"](base, teacher, [{"text": line} for line in tiny.sentences(40)])
    assert [step.name for step in fitted.report.steps if step.kept] == ["plain", "sharpened", "layers"]
    assert all(".mlp." in name or name == "model.norm.weight" for name in fitted.form.parts)


def test_the_example_of_a_merge_method(base, tuned, out):
    example(0)
    regraft.merge([tuned], out, base=base, method="clipped", parameters={"limit": 1})
    tiny.assert_same_outputs(tiny.load(out), tiny.load(tuned))


@every_page
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / target if target else page).read_text(encoding="utf-8", errors="replace")
        headings = [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in re.findall(r"(?m)^#+ (.*)", text)]
        assert not anchor or anchor in headings
