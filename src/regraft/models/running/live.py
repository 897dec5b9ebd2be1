"""A checkpoint as a model that runs, and passages as its inputs."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.sidefiles import SideFiles
from regraft.data.text import Passage
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.models import configs
from regraft.models.classes import Classes, task_type
from regraft.models.running.footprint import LONGEST_WINDOW, running_dtype
from regraft.models.view import view_of
from regraft.tensors.reader import Reader
from regraft.tensors.spec import Spec
from regraft.tensors.value import Value

Kind = Literal["causal", "encoder-decoder", "classifier", "encoder"]


@dataclass(frozen=True)
class Example:
    """One forward pass. Sequences are run singly, so no padding ever reaches a statistic."""

    inputs: dict[str, list[int]]
    positions: list[int] | None = None
    """Those whose predictions count; None for all."""
    targets: list[int] | None = None
    """The token that follows each of them."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.inputs.values()))


@dataclass(frozen=True, eq=False)
class LiveModel:
    label: str
    model: Any
    tokenizer: Any
    kind: Kind

    @property
    def window(self) -> int:
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or LONGEST_WINDOW
        return int(min(limit, self.tokenizer.model_max_length, LONGEST_WINDOW))

    @property
    def writes(self) -> bool:
        return self.kind in ("causal", "encoder-decoder")

    @cached_property
    def predicts(self) -> bool:
        """Whether it has a head. A bare encoder gives only hidden states."""
        with torch.no_grad():
            return self.kind != "encoder" or "logits" in self.run(Example({"input_ids": [0]}))

    def examples(self, passage: Passage) -> list[Example]:
        if self.kind == "causal":
            return self._causal(passage)
        context = "\n".join(turn.content for turn in passage.turns if turn.role != "assistant")
        if not self.writes:
            return [Example({"input_ids": self._truncated(f"{context}\n{passage.scored}".strip())})]
        source, target = (context, passage.scored) if context else _halves(passage.scored)
        ids = self.tokenizer(text_target=target, add_special_tokens=False).input_ids
        start = [self.model.generation_config.decoder_start_token_id or self.model.config.decoder_start_token_id or 0]
        return [
            Example({"input_ids": self._truncated(source), "decoder_input_ids": start + part[:-1]}, None, part)
            for part in (ids[first : first + self.window] for first in range(0, len(ids), self.window))
        ]

    def scored_bytes(self, passage: Passage) -> int:
        is_split = self.kind == "encoder-decoder" and len(passage.turns) == 1
        return len((_halves(passage.scored)[1] if is_split else passage.scored).encode(errors="replace"))

    def run(self, example: Example) -> Any:
        inputs = {name: torch.tensor([ids], device=self.model.device) for name, ids in example.inputs.items()}
        with configs.quietly():
            return self.model(**inputs, **{"use_cache": False} if self.writes else {})

    def logits(self, example: Example) -> Tensor:
        """One row for each prediction."""
        logits: Tensor | None = getattr(self.run(example), "logits", None)
        if logits is None:
            raise RegraftError(f"{self.label} is a {type(self.model).__name__}, which makes no predictions to compare.")
        logits = logits.float().reshape(-1, logits.shape[-1])
        if self.kind == "classifier" and (
            logits.shape[1] == 1 or self.model.config.problem_type == "multi_label_classification"
        ):
            # Each label is a question of its own, with the answers no and yes.
            return torch.stack([torch.zeros_like(logits[0]), logits[0]], dim=1)
        return logits if example.positions is None else logits[example.positions]

    def rendered(self, passage: Passage, *, to_be_answered: bool = False) -> str:
        if not (passage.is_chat and self.tokenizer.chat_template):
            return ("\n\n" if passage.is_chat else "").join(turn.content for turn in passage.turns)
        messages = [{"role": turn.role, "content": turn.content} for turn in passage.turns]
        try:
            return str(
                self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=to_be_answered)
            )
        except Exception as error:  # A template can raise whatever it likes.
            raise RegraftError(f"The chat template of {self.label} refuses a conversation: {error}") from error

    def start_for(self, passage: Passage) -> list[int]:
        """What precedes the text. A template writes its own start; plain text needs one to score its first token."""
        if passage.is_chat and self.tokenizer.chat_template:
            return []
        starts = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, self.tokenizer.cls_token_id)
        return [token for token in starts if token is not None][:1]

    def _causal(self, passage: Passage) -> list[Example]:
        text, start = self.rendered(passage), self.start_for(passage)
        spans, cursor = [], 0
        for turn in passage.turns:
            if (found := text.find(turn.content.strip(), cursor)) >= 0:
                cursor = found + len(turn.content.strip())
                spans += [(found, cursor)] * (turn.role == "assistant")
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=self.tokenizer.is_fast)
        ids = start + encoded.input_ids
        offsets = encoded.get("offset_mapping") or [(0, len(text))] * len(encoded.input_ids)
        counts = [False] * len(start) + [any(a < end and b > begin for begin, end in spans) for a, b in offsets]
        examples = []
        for first in range(0, len(ids) - 1, self.window):
            part = ids[first : first + self.window + 1]
            if positions := [at for at in range(len(part) - 1) if counts[first + at + 1]]:
                examples.append(Example({"input_ids": part[:-1]}, positions, [part[at + 1] for at in positions]))
        return examples

    def _truncated(self, text: str) -> list[int]:
        return list(self.tokenizer(text, truncation=True, max_length=self.window).input_ids)


def load_live(runner: Runner, classes: Classes, checkpoint: Checkpoint, other_files: SideFiles) -> LiveModel:
    """The caller has made room for it. `other_files` lends its tokenizer to a model that was saved without one."""
    label, architecture = checkpoint.label, classes.own(checkpoint)
    if architecture.unchecked:
        raise RegraftError(f"{label} cannot be run: transformers has no class for it ({architecture.unchecked}).")
    view = view_of(runner, checkpoint, architecture)
    if broken := view.missing + view.misshapen:
        raise RegraftError(f"{label} cannot be run", [f"{name} is missing or misshapen." for name in broken])
    skeleton = architecture.model
    if skeleton.main_input_name != "input_ids":
        raise RegraftError(f"{label} is a {architecture.class_name}, which does not take text.")
    found = (classes.tokenizer(files) for files in (checkpoint.files, other_files))
    if (tokenizer := next((own for own in found if own is not None), None)) is None:
        raise RegraftError(f"{label} has no tokenizer that loads, so it cannot be given text.")

    stored = {key: checkpoint.tensors[key] for group in view.groups for key in group.stored}
    dtype = running_dtype([value.spec for value in stored.values()])
    jobs = [Job(_read, (value, dtype), value.spec.nbytes) for value in stored.values()]
    tensors = dict(zip(stored, runner.run("Loading", jobs, here=True), strict=True))
    with configs.quietly():
        config = copy.deepcopy(skeleton.config)
        model = type(skeleton).from_pretrained(None, config=config, state_dict=tensors, dtype=getattr(torch, dtype))
    kind: Kind = "classifier" if task_type(architecture) == "SEQ_CLS" else "encoder"
    if model.can_generate():
        kind = "encoder-decoder" if model.config.is_encoder_decoder else "causal"
        model.generation_config.update(**configs.stop_tokens(checkpoint))
    return LiveModel(label, model.to(runner.device).eval().requires_grad_(False), tokenizer, kind)


def _read(reader: Reader, value: Value, dtype: str) -> Tensor:
    tensor = reader.whole(value).cpu()
    wanted = Spec(dtype, ())
    return tensor.to(wanted.torch_dtype) if value.spec.is_float and value.spec.itemsize < wanted.itemsize else tensor


def _halves(text: str) -> tuple[str, str]:
    """An encoder-decoder reads the first half of a plain text, and is scored on the second."""
    middle = text.find(" ", len(text) // 2)
    middle = middle if middle > 0 else len(text) // 2
    return text[:middle], text[middle:].strip()
