"""Finding and building the class that a checkpoint loads as."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto as auto

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import TIE_FLAG, require_plausible_depth, with_field
from regraft.checkpoint.sidefiles import SideFiles
from regraft.formats.jsonfiles import Json, dump_json
from regraft.models.architecture import Architecture
from regraft.models.configs import NoClass, load_config, normalised, or_no_class
from regraft.models.tokenizers import load_tokenizer

# PEFT's task types, and the class that serves each for a model_type.
_TASKS = {
    "CAUSAL_LM": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_2_SEQ_LM": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_CLS": auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "TOKEN_CLS": auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "QUESTION_ANS": auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    "FEATURE_EXTRACTION": auto.MODEL_MAPPING_NAMES,
}
_AUTO_CLASS_TASKS = {
    "AutoModelForCausalLM": "CAUSAL_LM",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForTokenClassification": "TOKEN_CLS",
}
_LIKELY = (*_TASKS.values(), auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)


@dataclass(frozen=True)
class Classes:
    """Builds architectures on the meta device, each once, and loads whatever else may run a model's own code."""

    trust_remote_code: bool = False
    _built: dict[tuple[str, bytes], Architecture] = field(default_factory=dict)

    def own(self, checkpoint: Checkpoint) -> Architecture:
        """The class that the config names, else the one that fits the tensors best, else none."""
        try:
            return self.build(checkpoint, checkpoint.declared_class)
        except NoClass as error:
            reason = error
        candidates = list(self._buildable(checkpoint, _names_for(checkpoint.config, _LIKELY)))
        best = min(candidates, key=lambda candidate: _misfit(candidate, checkpoint), default=None)
        if best is None or _misfit(best, checkpoint) >= len(checkpoint.root_tensors):
            return Architecture.from_names(checkpoint, reason)
        return best

    def like(self, checkpoint: Checkpoint, other: Architecture) -> Architecture:
        """The other's class under this checkpoint's config, which is how an adapter's user loads the base."""
        if other.class_name is None:
            return Architecture.from_names(checkpoint, NoClass(other.unchecked))
        if not checkpoint.config:
            return other
        try:
            return self.build(checkpoint, other.class_name)
        except NoClass:
            return self.own(checkpoint)

    def candidates(self, checkpoint: Checkpoint, named: str | None, task: str | None) -> Iterator[Architecture]:
        """The classes that an adapter may have been trained on, likeliest first."""
        stated = self.own(checkpoint)
        first = [named] if named else []
        if task in _TASKS and task != task_type(stated):
            first += _names_for(checkpoint.config, [_TASKS[task]])
        yield from self._buildable(checkpoint, first)
        yield stated
        yield from self._buildable(checkpoint, _names_for(checkpoint.config, _LIKELY))

    def build(self, checkpoint: Checkpoint, name: str | None) -> Architecture:
        key = (name or "", dump_json(checkpoint.config))
        if key not in self._built:
            require_plausible_depth(checkpoint.config, len(checkpoint.tensors), checkpoint.label)
            config = load_config(checkpoint.config, checkpoint.files, trust_remote_code=self.trust_remote_code)
            with or_no_class():
                model_class = self._find(checkpoint, name)
            self._built[key] = _on_meta(model_class, config)
        return self._built[key]

    def normalised(self, checkpoint: Checkpoint) -> Json:
        return normalised(checkpoint.config, checkpoint.files, trust_remote_code=self.trust_remote_code)

    def untied(self, config: Json, files: SideFiles) -> Json:
        """The config for a model whose embedding and head have parted."""
        changed = with_field(config, TIE_FLAG, False) | {TIE_FLAG: False}
        # T5 reads the flag as its output scaling, and ties whatever it says. Tensors that differ stay apart anyway.
        return config if normalised(changed, files, trust_remote_code=self.trust_remote_code).get(TIE_FLAG) else changed

    def tokenizer(self, files: SideFiles) -> Any | None:
        """The tokenizer as a user would load it, or None if there is none that loads."""
        return load_tokenizer(files, trust_remote_code=self.trust_remote_code)

    def processor(self, files: SideFiles) -> Any | None:
        """What prepares a model's images or sounds, or None if there is none that loads."""
        if not sidefiles.select(files, sidefiles.PROCESSOR):
            return None
        wanted = (*sidefiles.PROCESSOR, *sidefiles.TOKENIZER, *sidefiles.CHAT_TEMPLATE, *sidefiles.CODE)
        with sidefiles.as_folder(sidefiles.select(files, (sidefiles.CONFIG, *wanted))) as folder:
            for loader in ("AutoProcessor", "AutoImageProcessor", "AutoFeatureExtractor"):
                with suppress(NoClass), or_no_class():
                    load = getattr(transformers, loader).from_pretrained
                    processor = load(folder, trust_remote_code=self.trust_remote_code)
                    if not isinstance(processor, transformers.PreTrainedTokenizerBase):  # AutoProcessor's last resort.
                        return processor
        return None

    def _buildable(self, checkpoint: Checkpoint, names: list[str]) -> Iterator[Architecture]:
        for name in names:
            with suppress(NoClass):
                yield self.build(checkpoint, name)

    def _find(self, checkpoint: Checkpoint, name: str | None) -> Any:
        if name is None:
            raise NoClass("its config names no class")
        for reference in checkpoint.config.get("auto_map", {}).values() if self.trust_remote_code else ():
            if isinstance(reference, str) and reference.endswith(f".{name}"):
                with sidefiles.as_folder(sidefiles.select(checkpoint.files, sidefiles.CODE)) as folder:
                    return get_class_from_dynamic_module(reference, folder)
        model_class = getattr(transformers, name, None)
        if not (isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)):
            raise NoClass(f"{name} is not one of its classes")
        return model_class


def twin_of(model: Any, checkpoint: Checkpoint) -> Architecture:
    """A live model's architecture as its class builds it, without whatever has been wrapped around its layers."""
    try:
        if not isinstance(model, transformers.PreTrainedModel):
            raise NoClass("it is not a transformers model")
        return _on_meta(type(model), copy.deepcopy(model.config))
    except NoClass as reason:
        return Architecture.from_names(checkpoint, reason)


def _on_meta(model_class: Any, config: Any) -> Architecture:
    with or_no_class(), torch.device("meta"), torch.random.fork_rng(devices=[]):
        model = model_class._from_config(_part_for(model_class, config), attn_implementation="eager")
    return Architecture.of_model(model)


def task_type(architecture: Architecture) -> str | None:
    """PEFT's name for the class's task. None is right for any model; a wrong name breaks its forward pass."""
    model, name = architecture.model, architecture.class_name
    if model is None:
        return None
    if model.is_custom_code():
        served = (getattr(model.config, "auto_map", None) or {}).items()
        return next((_AUTO_CLASS_TASKS.get(key) for key, value in served if str(value).endswith(f".{name}")), None)
    if not {"input_ids", "inputs_embeds"} <= inspect.signature(model.forward).parameters.keys():
        return None
    task = next((task for task, classes in _TASKS.items() if name in classes.values()), None)
    return None if task == "SEQ_2_SEQ_LM" and not model.config.is_encoder_decoder else task


def quantized_on_loading(architecture: Architecture) -> list[str]:
    """The weights that transformers gives to bitsandbytes by default: its plain linear layers, less those it spares."""
    from transformers.pytorch_utils import Conv1D
    from transformers.quantizers import HfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    model = architecture.model
    spared = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
    return [
        f"{name}.weight"
        for name, module in model.named_modules()
        if (type(module) is torch.nn.Linear or isinstance(module, Conv1D)) and should_convert_module(name, spared)
    ]


def _names_for(config: Json, tables: Any) -> list[str]:
    entries = (table.get(str(config.get("model_type"))) for table in tables)
    return list(dict.fromkeys(entry if isinstance(entry, str) else entry[0] for entry in entries if entry))


def _part_for(model_class: Any, config: Any) -> Any:
    """A text-only class on a multimodal checkpoint takes its own section of the config."""
    wanted = model_class.config_class
    for part in (config, *(getattr(config, key, None) for key in config.sub_configs)):
        # By name, because custom code is imported afresh for each folder.
        if wanted is None or type(part).__name__ == wanted.__name__:
            return part
    if isinstance(config, wanted):
        return config
    raise NoClass(f"{model_class.__name__} does not take a {config.model_type} config")


def _misfit(architecture: Architecture, checkpoint: Checkpoint) -> int:
    groups = architecture.groups({key: value.spec for key, value in checkpoint.tensors.items()}, checkpoint.label)
    loaded = {name for group in groups for name in group.loaded}
    unknown = len(checkpoint.root_tensors) - sum(len(group.stored) for group in groups)
    return unknown + sum(loaded.isdisjoint(architecture.tied_to(name)) for name in architecture.shapes)
