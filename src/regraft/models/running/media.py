"""Images and sounds as a model's inputs, made by the model's own processor."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from regraft.data.media import MediaFolder
from regraft.engine import progress
from regraft.errors import RegraftError
from regraft.models.running.examples import Example
from regraft.models.running.generation import PLAIN_DECODING, until_stop
from regraft.models.running.model import RunningModel

_REQUESTS = {"images": "Describe this image.", "audio": "Describe this recording."}
_ARGUMENTS = {"images": ("pixel_values", "flattened_patches"), "audio": ("input_features", "input_values")}
_LONGEST_ANSWER = 48
_GENERATED_TOGETHER = 4
_PER_TOKEN = ("token_type_ids", "mm_token_type_ids")


def processor_of(model: RunningModel, folder: MediaFolder) -> Any:
    if not any(map(model.takes, _ARGUMENTS[folder.medium])):
        raise RegraftError(f"{model.label} is a {model.architecture.class_name}, which does not take {folder.medium}.")
    loaded = (model.classes.processor(files) for files in model.files)
    if (processor := next((one for one in loaded if one is not None), None)) is None:
        raise RegraftError(
            f"{model.label} has no processor that loads, so it cannot be given {folder.medium}. It needs its "
            "preprocessor_config.json, and some processors need torchvision."
        )
    return processor


def media_examples(model: RunningModel, processor: Any, folder: MediaFolder, names: Sequence[str]) -> list[Example]:
    """One for each file. A language model's also holds a request to describe it, which is still to be answered."""
    examples = []
    for index, name in enumerate(names):
        inputs = _processed(model, processor, folder, name)
        ids = {"input_ids": inputs.pop("input_ids")[0].tolist()} if "input_ids" in inputs else {}
        if ids:
            inputs.pop("attention_mask", None)
        examples.append(Example(ids, media=inputs, passage=index))
    return examples


def generate_answers(model: RunningModel, examples: Sequence[Example]) -> list[list[int]]:
    """The ids of each greedy transcript or description. An encoder-decoder's begin with those that start it off."""

    def shapes(example: Example) -> list[Any]:
        return [*map(len, example.ids.values()), *(tuple(tensor.shape) for tensor in example.media.values())]

    groups = [
        alike[first : first + _GENERATED_TOGETHER]
        for alike in (list(alike) for _, alike in groupby(sorted(examples, key=shapes), key=shapes))
        for first in range(0, len(alike), _GENERATED_TOGETHER)
    ]
    longest = min(_LONGEST_ANSWER, (model.text_field("max_target_positions") or 2 * _LONGEST_ANSWER) // 2)
    answers = {}
    with progress.steps("Generating text", len(groups)) as advance:
        for group in groups:
            inputs = {name: torch.cat([example.media[name] for example in group]) for name in group[0].media}
            inputs |= {name: torch.tensor([example.ids[name] for example in group]) for name in group[0].ids}
            on_device = {name: tensor.to(model.device) for name, tensor in inputs.items()}
            rows = model.generate(**on_device, **PLAIN_DECODING, max_new_tokens=longest, return_dict_in_generate=True)
            for example, ids in zip(group, rows.tolist(), strict=True):
                if model.kind == "causal":
                    answers[example] = until_stop(ids[len(example.ids["input_ids"]) :], model.stop_ids)
                else:
                    answers[example] = [ids[0], *until_stop(ids[1:], model.stop_ids)]
            advance(1)
    return [answers[example] for example in examples]


def with_answer(model: RunningModel, processor: Any, example: Example, answer: list[int]) -> Example:
    """The example, scored on this answer."""
    if model.kind == "causal":
        first, ids, name = len(example.ids["input_ids"]), example.ids["input_ids"] + answer, "input_ids"
    else:
        # Whisper's language and task are chosen for it, as special tokens after the start.
        special = set(getattr(processor, "tokenizer", processor).all_special_ids)
        first = next((at for at, token in enumerate(answer) if at and token not in special), len(answer) - 1)
        ids, name = answer, "decoder_input_ids"
    return replace(
        example,
        ids=example.ids | {name: ids[:-1]},
        media={key: _lengthened(key, tensor, len(ids) - 1) for key, tensor in example.media.items()},
        positions=list(range(first - 1, len(ids) - 1)),
        targets=ids[first:],
        is_answer=True,
    )


def _processed(model: RunningModel, processor: Any, folder: MediaFolder, name: str) -> dict[str, Tensor]:
    is_image = folder.medium == "images"
    part = getattr(processor, "image_processor" if is_image else "feature_extractor", processor)
    rate = {} if is_image else {"sampling_rate": part.sampling_rate}
    content = folder.image(name) if is_image else folder.sound(name, part.sampling_rate)
    try:
        if model.kind == "causal":
            given = {"text": _request(processor, folder), folder.medium: content}
            inputs = processor(**given, **rate, return_tensors="pt")
        else:
            inputs = part(content, **rate, return_tensors="pt")
    except Exception as error:  # Each processor refuses in its own way.
        raise RegraftError(f"The processor of {model.label} refuses {name} in {folder.label}: {error}") from error
    return {key: value for key, value in inputs.items() if isinstance(value, Tensor)}


def _request(processor: Any, folder: MediaFolder) -> str:
    kind, request = "image" if folder.medium == "images" else "audio", _REQUESTS[folder.medium]
    if not getattr(processor, "chat_template", None):
        return f"{getattr(processor, f'{kind}_token', '')} {request}".strip()
    chat = [{"role": "user", "content": [{"type": kind}, {"type": "text", "text": request}]}]
    text: str = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return text.removeprefix(processor.tokenizer.bos_token or "") if _adds_start(processor.tokenizer) else text


def _adds_start(tokenizer: Any) -> bool:
    return bool(tokenizer("").input_ids[:1] == [tokenizer.bos_token_id])


def _lengthened(name: str, tensor: Tensor, length: int) -> Tensor:
    """Some of a processor's outputs have an entry for each token, and need one for each of the answer's too."""
    if name not in (*_PER_TOKEN, "cross_attention_mask"):
        return tensor
    last = tensor[:, -1:].repeat_interleave(length - tensor.shape[1], dim=1)
    return torch.cat([tensor, last], dim=1)
