import inspect
import json
import os
import subprocess
import sys

import pytest
import torch
from typer.main import get_command

import regraft
from regraft.cli import app
from support import tiny
from support.cli import run

COMMANDS = {
    f"{name} {word}".strip(): member
    for name, command in get_command(app).commands.items()
    for word, member in getattr(command, "commands", {"": command}).items()
}


def test_the_main_job(base, tuned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "LlamaForCausalLM" in run("inspect", "base").stdout
    assert "base → tuned: a merged LoRA of rank 2 on q_proj, v_proj" in run("diff", "base", "tuned").stdout
    assert "Dry run" in run("extract", "base", "tuned", "-o", "lora", "--dry-run").stdout
    assert "4 modules at rank 2" in run("extract", "base", "tuned", "-o", "lora").stdout
    assert "q_proj, v_proj" in run("inspect", "lora").stdout
    assert "Wrote merged" in run("apply", "base", "lora", "-o", "merged", "--shard-size", "30KB").stdout
    assert "merged is whole" in run("verify", "merged", "base", "lora").stdout
    tiny.assert_same_outputs(tiny.load(tmp_path / "merged"), tiny.load(tuned))
    (tmp_path / "merged" / "config.json").write_text("{}")
    assert "config.json has changed" in run("verify", "merged", status=1).stdout


def test_the_adapter_commands(base, tuned, adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "not bound" in run("adapter", "check", "base", "adapter").stderr
    assert "bound to base" in run("adapter", "bind", "base", "adapter", "-o", "bound").stdout
    assert "is sound in vllm" in run("adapter", "check", "base", "bound", "--for", "vllm").stdout
    assert "another base" in run("adapter", "check", "tuned", "bound", status=1).stdout
    assert "rank 8" in run("adapter", "combine", "adapter", "bound", "--weights", "-1,0.5", "-o", "sum").stdout
    assert "rank 2" in run("adapter", "resize", "sum", "--rank", 2, "-o", "small").stdout


def test_compare_as_a_gate(base, tuned, out):
    tiny.save(tiny.tokenizer(), base)
    assert "KL divergence" in run("extract", base, tuned, "-o", out, "--text", "self", "--max-tokens", 999).stdout
    assert "is within" in run("compare", tuned, f"{base}+{out}", "--max-kl", 1e-6, "--max-tokens", 99).stdout
    assert "is above" in run("compare", tuned, base, "--max-kl", 1e-7, "--max-tokens", 99, status=1).stdout


def test_json_is_alone_on_stdout(base, tuned, out):
    result = run("extract", base, tuned, "-o", out, "--rank", 1, "--json")
    assert "warning:" in result.stderr
    assert regraft.ExtractResult.model_validate_json(result.stdout).rank == 1
    for arguments in (
        ["inspect", base],
        ["diff", base, tuned],
        ["verify", out],
        ["apply", base, out, "-o", out.parent / "m"],
    ):
        printed = json.loads(run(*arguments, "--json").stdout)
        assert (printed["version"], printed["command"]) == (1, arguments[0])


def test_a_mistake_is_one_message_with_the_path_as_typed(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run("diff", "base", "./[b]nowhere/", status=2)
    assert (result.stdout, result.stderr) == ("", "error: ./[b]nowhere/ does not exist.\n")


def test_names_from_a_file_stay_text(base):
    tiny.edit_tensors(base, lambda own: own | {"[red]x[/blue]:smile:\x1b[2J": torch.ones(1)})
    assert r"[red]x[/blue]:smile:\x1b[2J" in run("inspect", base).stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_and_its_function_take_the_same_options(name):
    function = inspect.signature(getattr(regraft, name.replace(" ", "_"))).parameters
    options = {
        option.name: option.default for option in COMMANDS[name].params if option.name not in ("as_json", "html")
    }
    assert options.keys() == function.keys()
    for option, parameter in function.items():
        if parameter.default is not parameter.empty:
            # A flag that may repeat has a list where the function also takes one value.
            assert (options[option] or None) in (parameter.default or None, [parameter.default])
    assert "Example: regraft" in run(*name.split(), "--help").stdout


def test_the_quick_commands_import_no_torch(base, adapter, out):
    regraft.adapter_bind(base, adapter, out)
    script = (
        "import sys; from regraft.cli import app\n"
        "base, adapter, out = sys.argv[1:]\n"
        "for line in (['--help'], ['inspect', base], ['inspect', adapter], ['verify', out, base, adapter],\n"
        "             ['adapter', 'check', base, out]):\n"
        "    assert not app(line, standalone_mode=False)\n"
        "assert not {'torch', 'transformers', 'huggingface_hub'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, base, adapter, out], check=True, capture_output=True)


def test_a_terminal_that_knows_only_ascii(base):
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-m", "regraft", "inspect", base], env=environment, capture_output=True)
    assert (done.returncode, b"LlamaForCausalLM" in done.stdout) == (0, True)


def test_the_version_and_shell_completion():
    assert run("--version").stdout == f"regraft {regraft.__version__}\n"
    typed = {"_REGRAFT_COMPLETE": "complete_bash", "COMP_WORDS": "regraft merge --files", "COMP_CWORD": "2"}
    done = subprocess.run([sys.executable, "-m", "regraft"], env=os.environ | typed, capture_output=True, text=True)
    assert done.stdout.split() == ["--files-from"]


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_no_color(no_colour, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": no_colour}.items():
        monkeypatch.setenv(name, value)
    assert ("31m" in run("inspect", "./nowhere", status=2).stderr) == (not no_colour)


def test_ctrl_c_says_how_to_go_on(base, tuned, out, monkeypatch):
    monkeypatch.setattr("regraft.checkpoint.staging.Stage.publish", tiny.ctrl_c)
    assert run("merge", base, tuned, "-o", out, status=130).stderr.endswith("Add --resume to continue from here.\n")
    assert not out.exists()


@pytest.mark.parametrize("name", COMMANDS)
def test_an_option_that_does_not_repeat_is_refused_twice(name):
    for option in (one for one in COMMANDS[name].params if one.param_type_name == "option" and not one.multiple):
        value = [] if option.is_flag else ["1"]
        result = run(*name.split(), option.opts[0], *value, option.opts[-1], *value, status=2)
        assert f"{option.opts[-1]} is given 2 times" in result.stderr


@pytest.mark.parametrize("failure", [TypeError("ours"), SystemExit(1), EOFError(), BaseException()])
def test_a_crash_is_not_taken_for_a_fault(failure, base, monkeypatch):
    def crash(*_, **__):
        raise failure

    monkeypatch.setattr("regraft.checks.verify.verify_output", crash)
    result = run("verify", base, status=70)
    assert type(failure).__name__ in result.stderr
    assert result.stderr.endswith("regraft verify crashed, which is no verdict on its input.\n")


def test_warnings_come_before_the_work(base, tuned, out, monkeypatch):
    torch.save({"nested": {}}, tuned / "head.pt")
    monkeypatch.setattr("regraft.formats.container.Slot.write", tiny.ctrl_c)
    assert "warning: Left out head.pt" in run("merge", base, tuned, "-o", out, status=130).stderr


def test_every_public_name_resolves():
    assert all(getattr(regraft, name) for name in regraft.__all__)
    assert not hasattr(regraft, "extrakt")


def test_help_lists_every_command_under_a_job():
    listing = run("--help").stdout
    assert listing.index("Merge models:") < listing.index("Check a model:")
    assert [name for name in COMMANDS if f"\n  {name}  " not in listing] == []
