"""The manual's commands run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import saes
import tiny
from test_cli import run

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@every_page
def test_commands(page, base, tuned, adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save(tiny.tokenizer(), base)
    adapter.rename("lora")
    tiny.save(tiny.tokenizer(80), tiny.save(tiny.build(vocab_size=80), tmp_path / "donor"))
    Path("tokens.txt").write_text("<tool>\n")
    for recipe in re.findall(r"```yaml\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        Path("recipe.yaml").write_text(recipe)
    if page.name == "sae.md":
        saes.manual_inputs(tmp_path)
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    lines = [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]
    commands = [line[1:] for line in lines if line[:1] == ["regraft"]]
    if not any(command[0] == "extract" for command in commands):
        run("extract", "base", "tuned", "-o", "adapter")
    for command in commands:
        assert run(*command).stdout


@every_page
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / target if target else page).read_text(encoding="utf-8")
        headings = [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in re.findall(r"(?m)^#+ (.*)", text)]
        assert not anchor or anchor in headings
