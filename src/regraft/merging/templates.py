"""Chat templates: the built-in ones, written from their public formats, and putting one in a model's files."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import dump_json

BUILT_IN = {
    "alpaca": (
        "{%- for message in messages -%}"
        "{%- if message.role == 'system' -%}{{ message.content | trim + '\\n\\n' }}"
        "{%- elif message.role == 'assistant' -%}"
        "{{ '### Response:\\n' + message.content | trim + eos_token + '\\n\\n' }}"
        "{%- else -%}{{ '### Instruction:\\n' + message.content | trim + '\\n\\n' }}{%- endif -%}"
        "{%- endfor -%}"
        "{%- if add_generation_prompt -%}{{ '### Response:\\n' }}{%- endif -%}"
    ),
    "chatml": (
        "{%- for message in messages -%}"
        "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
        "{%- endfor -%}"
        "{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\\n' }}{%- endif -%}"
    ),
    "exaone": (
        "{%- if messages[0].role != 'system' -%}{{ '[|system|][|endofturn|]\\n' }}{%- endif -%}"
        "{%- for message in messages -%}"
        "{{ '[|' + message.role + '|]' + message.content + ('\\n' if message.role == 'user' else '[|endofturn|]\\n') }}"
        "{%- endfor -%}"
        "{%- if add_generation_prompt -%}{{ '[|assistant|]' }}{%- endif -%}"
    ),
    "llama3": (
        "{{ bos_token }}{%- for message in messages -%}"
        "{{ '<|start_header_id|>' + message.role + '<|end_header_id|>\\n\\n' + message.content | trim + '<|eot_id|>' }}"
        "{%- endfor -%}"
        "{%- if add_generation_prompt -%}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{%- endif -%}"
    ),
    "mistral": (
        "{%- set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' -%}"
        "{{ bos_token }}{%- for message in messages if message.role != 'system' -%}"
        "{%- if message.role == 'assistant' -%}{{ ' ' + message.content + eos_token }}"
        "{%- else -%}{{ ' [INST] ' + (system if loop.first else '') + message.content + ' [/INST]' }}{%- endif -%}"
        "{%- endfor -%}"
    ),
}
END_OF_TURN = {"chatml": "<|im_end|>", "exaone": "[|endofturn|]", "llama3": "<|eot_id|>"}
"""The other built-in templates end a turn with the tokenizer's own end token."""


def choose_template(wanted: str, inputs: Iterable[Checkpoint]) -> str | None:
    """`auto` is the most common among the inputs, and the earliest of those that are equally so."""
    if wanted == "auto":
        counts = Counter(template for model in inputs if (template := model.chat_templates.get("default")))
        return max(counts, key=counts.__getitem__, default=None)
    if wanted not in BUILT_IN:
        import jinja2

        # The tag is transformers' own, and marks what a model should learn to write.
        plain = wanted.replace("endgeneration", "endwith").replace("generation %}", "with %}")
        try:
            jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain.replace("generation -%}", "with %}"))
        except jinja2.TemplateSyntaxError as error:
            raise RegraftError(
                f"chat_template is not valid Jinja at its line {error.lineno}: {error.message}"
            ) from None
    return BUILT_IN.get(wanted, wanted)


def with_template(checkpoint: Checkpoint, template: str) -> dict[str, Path | bytes]:
    """Return its files with this template, and with no other template left that a loader could take."""
    files = {
        name: content
        for name, content in checkpoint.files.items()
        if not sidefiles.matches(name, sidefiles.CHAT_TEMPLATE)
    }
    if "chat_template" in (settings := checkpoint.json(sidefiles.TOKENIZER_CONFIG)):
        files[sidefiles.TOKENIZER_CONFIG] = dump_json(settings | {"chat_template": template})
    return files | {"chat_template.jinja": template.encode()}
