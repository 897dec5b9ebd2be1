"""Embedders and rerankers in GGUF: how llama.cpp is to make one vector, or one score, of a text's tokens."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from gguf import PoolingType

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import TIE_FLAG, with_field
from regraft.checkpoint.sentence_modules import GGUF_POOLING, SentenceModules
from regraft.errors import RegraftError, refuse_if
from regraft.exporting.gguf.mapping import UNUSED, GgufMapping, family_of
from regraft.formats.chat_templates import compiled
from regraft.formats.gguf.families import EMBEDDING
from regraft.formats.gguf.families.bert import CLASSIFIER, LABELS, Bidirectional, labels_in
from regraft.formats.gguf.file import ARCHITECTURE, Metadata
from regraft.formats.gguf.routes import Route, order
from regraft.formats.gguf.vocabulary import TEMPLATE, pair_framing
from regraft.models import roles
from regraft.tensors.rows import ZERO
from regraft.workspace import Workspace

_SCORE = "score.weight"
_SCORING_DECODERS = ("qwen3", "qwen3vl")
_COMPUTED_MODULES = ("Transformer", "Pooling", "Normalize", "Dropout", "LogitScore")
_QUERY, _DOCUMENT = "{query}", "{document}"
_OF_PAIRS = re.compile("entail|contradict|duplicate|equivalent|paraphras|similar|relevant|nli$|^(rte|mrpc|qqp)$", re.I)
"""The labels and the names of tasks that compare two texts."""


def pooled_mapping(work: Workspace, model: Checkpoint, mapped: Callable[[Checkpoint], GgufMapping]) -> GgufMapping:
    """The mapping that `mapped` gives, with the pooling and the scoring head of an embedder or a reranker."""
    if (family := family_of(model)) is None:
        return mapped(model)
    listed, labels = SentenceModules.of(model), labels_in(model.config)
    is_encoder = issubclass(family, Bidirectional)
    scores = bool(labels or listed.first("LogitScore")) and (is_encoder or family.architecture in _SCORING_DECODERS)
    if not (is_encoder or scores or listed.pooling_modes):
        return mapped(model)
    refuse_if(_inexpressible(model, listed, is_encoder), f"{model.label} cannot be written as GGUF")

    mapping = mapped(model) if is_encoder else _without_head(model, mapped)
    if scores and is_encoder:
        _check_segments(work, model, listed, mapping, labels)
    elif scores:
        mapping = _with_scores(model, listed, mapping, labels)
    elif not listed.pooling_modes:
        work.notes.append(
            f"{model.label} states no pooling, so the GGUF takes the mean, as sentence-transformers does."
        )
    pooling = PoolingType.RANK if scores else GGUF_POOLING[(*listed.pooling_modes, "mean")[0]]
    keys: Metadata = {"pooling_type": pooling.value}
    if model.config.get("is_causal") is False:
        keys["attention.causal"] = False
    fields = mapping.fields | {f"{family.architecture}.{key}": value for key, value in keys.items()}
    return replace(mapping, fields=fields, notes=(*mapping.notes, *(() if scores else _left_to_callers(model, listed))))


def _inexpressible(model: Checkpoint, listed: SentenceModules, is_encoder: bool) -> Iterator[str]:
    for module in listed.modules:
        if module.kind not in _COMPUTED_MODULES:
            yield f"llama.cpp does not compute its {module.kind} module, so it would give other vectors or scores."
    modes = listed.pooling_modes
    if len(modes) > 1 or not GGUF_POOLING.keys() >= set(modes):
        yield f"It pools by {' and '.join(modes)}, and llama.cpp only by one of {', '.join(GGUF_POOLING)}."
    if listed.prompts and not listed.pools_prompt and modes != ("lasttoken",):
        yield "Its pooling skips the prompt's tokens, which llama.cpp cannot tell from the text's."
    if not is_encoder and "AutoModel" in (model.config.get("auto_map") or ()) and "is_causal" not in model.config:
        yield "Its own code may let tokens attend to later ones. Say in its config whether it is_causal."


def _without_head(model: Checkpoint, mapped: Callable[[Checkpoint], GgufMapping]) -> GgufMapping:
    """These predict no tokens, and many are saved without a head though they are not tied."""
    heads = [name for name in (_head_of(model), _SCORE) if name in model.tensors]
    trunk = replace(model, tensors={name: value for name, value in model.tensors.items() if name not in heads})
    mapping = mapped(trunk.with_config(with_field(model.config, TIE_FLAG, True)))
    return replace(mapping, dropped=mapping.dropped | dict.fromkeys(filter(None, heads), UNUSED))


def _head_of(model: Checkpoint) -> str | None:
    return next((table.name for table in roles.token_tables(model) if table.role == "head"), None)


def _with_scores(model: Checkpoint, listed: SentenceModules, mapping: GgufMapping, labels: list[str]) -> GgufMapping:
    """llama.cpp takes a softmax over the scores. Beside a row of zeros, that is the sigmoid of a lone one."""
    ((embedding, (tokens, width)),) = mapping.routes[EMBEDDING].sources.items()
    if module := listed.first("LogitScore"):
        source, shape, labels = _head_of(model) or embedding, (tokens, width), ["yes", "no"]
        named = [module.config.get("true_token_id"), module.config.get("false_token_id")]
        rows: list[Any] = named[:1] if named[1] is None else named
    else:
        source, shape, rows = _SCORE, (len(labels), width), list(range(len(labels)))
        labels = labels if len(labels) > 1 else ["yes", "no"]
    if not (Route({source: shape}, shape).fits(model.tensors) and all(row in range(shape[0]) for row in rows)):
        raise RegraftError(f"{model.label} scores texts with rows of {source} that it does not have.")
    route = Route({source: shape}, (len(labels), width), rows=order([*rows, ZERO][: len(labels)]))
    fields: Metadata = {f"{mapping.fields[ARCHITECTURE]}.{LABELS}": labels}
    notes = mapping.notes
    if template := _rerank_template(model, listed):
        fields[f"{TEMPLATE}.rerank"] = template
    else:
        notes += (f"{model.label} has no template for a query and a document, so llama.cpp will simply join them.",)
    dropped = {name: reason for name, reason in mapping.dropped.items() if name != source}
    routes = mapping.routes | {CLASSIFIER: route}
    return replace(mapping, fields=mapping.fields | fields, routes=routes, dropped=dropped, notes=notes)


def _rerank_template(model: Checkpoint, listed: SentenceModules) -> str | None:
    """llama.cpp puts the two texts into a plain string. sentence-transformers gives them to the chat template."""
    turns = {"system": listed.prompts.get(listed.default_prompt), "query": _QUERY, "document": _DOCUMENT}
    prompt = _rendered(model, listed, turns)
    return prompt if _QUERY in prompt and _DOCUMENT in prompt else None


def _rendered(model: Checkpoint, listed: SentenceModules, turns: dict[str, str | None]) -> str:
    """Empty if the model has no chat template, or one that refuses these roles."""
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if listed.has_typed_content else text}
        for role, text in turns.items()
        if text
    ]
    try:
        return compiled(model.chat_templates.get("default", "")).render(messages=messages, **listed.template_options)
    except Exception:  # The template is the model's code.
        return ""


def _check_segments(
    work: Workspace, model: Checkpoint, listed: SentenceModules, mapping: GgufMapping, labels: list[str]
) -> None:
    """llama.cpp gives every token the first token type, and a BERT was trained with the second for a second text."""
    if mapping.fields["tokenizer.ggml.token_type_count"] == 1:
        return
    if (tokenizer := model.json("tokenizer.json")) and not pair_framing(tokenizer)[1]:
        return
    cause = f"{model.label} tells two texts apart by their token types, which llama.cpp does not have"
    is_reranker = listed.general.get("model_type") == "CrossEncoder" or any("sbert_ce" in key for key in model.config)
    if is_reranker or len(labels) == 1 or "sentence_transformers" in model.config:
        raise RegraftError(
            f"{cause}, so its scores would be wrong there. llama.cpp runs rerankers that are built on XLM-R, "
            "RoBERTa, ModernBERT or Qwen3."
        )
    if any(map(_OF_PAIRS.search, [*labels, str(model.config.get("finetuning_task"))])):
        raise RegraftError(
            f"{cause}. Its labels ({wording.listing(labels)}) compare two texts, and would be wrong there."
        )
    if labels[0] == "LABEL_0":
        raise RegraftError(
            f"{cause}, and its labels do not show whether it is given pairs. If it classifies single texts, name them "
            "under id2label in its config.json."
        )
    work.notes.append(f"{cause}. Give it single texts there.")


def _left_to_callers(model: Checkpoint, listed: SentenceModules) -> Iterator[str]:
    """What sentence-transformers does to a text or a vector, and no GGUF can state."""
    if listed.uses_template and (text := _rendered(model, listed, {"user": "TEXT"})):
        yield f"llama.cpp does not apply an embedder's chat template, so send each text as {text!r}."
    if listed.prompts:
        prompts = wording.listing((f"{prompt!r} ({name})" for name, prompt in listed.prompts.items()), 2)
        yield f"llama.cpp adds no prompt, so start each text with its own: {prompts}."
    if width := listed.general.get("truncate_dim"):
        yield f"llama.cpp gives whole vectors, of which sentence-transformers keeps the first {width} numbers."
