"""Reading a chat format off its template. tests/parity has Ollama run the result."""

from datetime import date

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import regraft
from regraft.exporting.ollama.gaps import gaps_of
from regraft.exporting.ollama.own_template import ARGUMENTS, SYSTEM, TOOLS, Item, Mode, OwnTemplate
from support import ggufs, tiny, vocabs

TURNS = """{{ bos_token -}}
{% if messages[0].role != 'system' %}<system>Today is {{ strftime_now('%d %b %Y') }}.{% endif %}
{% if tools %}<tools>{{ tools | tojson(indent=2) }}{% endif %}
{% for turn in messages %}<{{ turn.role }}>{% generation %}{{ turn.content | trim }}{% endgeneration %}
{% for call in turn.tool_calls %}<call>{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}"""
NUMBERED = "{% for turn in messages %}{{ loop.index }}. {{ turn.content }}{% endfor %}"


def modelfile(template, tmp_path, **generation):
    tokenizer = vocabs.donors()
    tokenizer.chat_template = template
    folder = ggufs.save(ggufs.build("llama3"), tmp_path / "model", tokenizer)
    tiny.edit_json(folder / "generation_config.json", **generation)
    result = regraft.quantize(folder, tmp_path / "out", to="Q8_0")
    return result, (tmp_path / "out/Modelfile").read_text()


def test_the_gaps_give_the_prompt_of_transformers():
    tokens = {"tokens": ["<s>", "</s>"], "bos_token_id": 0, "eos_token_id": 1, "add_bos_token": True}
    fields = {"tokenizer.chat_template": TURNS} | {f"tokenizer.ggml.{key}": value for key, value in tokens.items()}
    gaps = gaps_of(OwnTemplate(fields))
    call = {"type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}
    roles = {"user": "Hi", "assistant": "Wait", "tool": "42"}
    messages = [{"role": role, "content": text} for role, text in roles.items()]
    messages[1]["tool_calls"] = [call, call]
    items = [*map(Item, ("user", "answer", "call", "call", "result"), ("Hi", "Wait", "f", "f", "42"))]
    for system in ([], [{"role": "system", "content": SYSTEM}]):
        options = {"tools": TOOLS, "add_generation_prompt": True, "bos_token": "", "eos_token": "</s>"}
        (own,), _ = render_jinja_template([system + messages], chat_template=TURNS, **options)
        assert gaps.prompt(items, Mode(bool(system), has_tools=True), date.today()) == own
    assert gaps.trimmed >= {"user", "answer", SYSTEM}


def test_a_models_text_cannot_end_the_template_or_open_an_action(tmp_path):
    result, content = modelfile('{{ \'"""\\nFROM other {{ .Tools }}\' }}' + vocabs.TEMPLATE, tmp_path)
    assert (content.count('"""'), content.count("{{ .Tools }}"), result.notes) == (2, 0, [])


@pytest.mark.parametrize("template", [NUMBERED, "{% if %}", "{{ messages.__class__.__mro__ }}"])
def test_where_no_template_gives_the_prompt_it_says_which_ollama_does(template, tmp_path):
    result, content = modelfile(template, tmp_path)
    assert 'TEMPLATE "' not in content
    assert all(
        "needs Ollama 0.30" in text for text in (result.notes[0], content, (tmp_path / "out/README.md").read_text())
    )


def test_tools_that_cannot_be_written_alike_are_not_offered(tmp_path):
    result, content = modelfile(
        "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + vocabs.TEMPLATE, tmp_path
    )
    assert result.notes == ["For tool calls, use Ollama 0.30 or later."]
    assert "<|turn|>" in content
    assert ".Tools" not in content


@pytest.mark.parametrize("samples", [True, False])
def test_the_sampling_defaults_are_the_models(samples, tmp_path):
    _, content = modelfile(None, tmp_path, do_sample=samples, temperature=0.6, top_k=20, repetition_penalty=1.05)
    fields = ggufs.read(tmp_path / "out")[0]
    wanted = {"penalty_repeat": 1.05} | ({"temp": 0.6, "top_k": 20} if samples else {})
    stated = {key.rpartition(".")[2]: value for key, value in fields.items() if key.startswith("general.sampling.")}
    assert stated == pytest.approx(wanted)
    assert ("PARAMETER temperature 0.6\nPARAMETER top_k 20\n" in content) == samples
    assert "PARAMETER repeat_penalty 1.05\n" in content
