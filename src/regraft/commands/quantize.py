"""`regraft quantize`."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import regraft
from regraft.errors import RegraftError
from regraft.options import (
    AUTO,
    BASE_FORMS,
    DEFAULT_SEED,
    DEFAULT_SHARD_SIZE,
    DEFAULT_TOKENS,
    MODEL_FORMS,
    TEXT_FORMS,
    AnyBase,
    Argument,
    BaseAs,
    Context,
    Device,
    DryRun,
    FitTokens,
    Memory,
    Option,
    Output,
    Overwrite,
    PathLike,
    Ray,
    Resume,
    Seed,
    Switch,
    Texts,
    TrustRemoteCode,
    Workers,
    command,
    parse_choice,
    parse_size,
    require_context,
    require_tokens,
)
from regraft.quantizing.request import QuantizeRequest, RungRequest, SizeBudget

if TYPE_CHECKING:
    from regraft.inputs import Model

_NO_MODEL = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")
_MIXES = (
    *("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "Q2_K_S", "Q2_K"),
    *("IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ3_M", "Q3_K_S", "Q3_K_M", "Q3_K_L"),
    *("IQ4_XS", "IQ4_NL", "Q4_0", "Q4_K_S", "Q4_K_M", "Q5_0", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"),
)
_TYPES = (*_MIXES, "F16", "BF16", "F32", "fp8", "w4a16")
_SPELLINGS = {name.upper(): name for name in _TYPES} | {
    "Q3_K": "Q3_K_M",
    "Q4_K": "Q4_K_M",
    "Q5_K": "Q5_K_M",
    "FP16": "F16",
    "FP32": "F32",
}


@command("regraft quantize base/+adapter/ --to Q4_K_M --to Q8_0 --text self --name my-model -o out/")
def quantize(
    model: Annotated[PathLike, Argument("MODEL", MODEL_FORMS)],
    output: Output,
    *,
    to: Annotated[
        str | Sequence[str] | None,
        Option("TYPE", f"{', '.join(_TYPES[:-2])} for GGUF, a file for each; fp8 or w4a16 for vLLM.", repeats=True),
    ] = None,
    text: Annotated[
        Texts | None, Option("TEXT", f"Fit the rounding to this, and report the KL. {TEXT_FORMS}", repeats=True)
    ] = None,
    no_self: Annotated[bool, Switch("Fit to --text alone, without text that the model writes.")] = False,
    budget: Annotated[
        int | str | Sequence[int | str] | None,
        Option(
            "SIZE|BITS",
            "The most that a GGUF may take, as in 4GB or 3.5bpw. Each tensor's type is chosen by its effect. "
            "May repeat.",
            repeats=True,
        ),
    ] = None,
    name: Annotated[str | None, Option("NAME", "What the model is called, as in NAME-Q4_K_M.gguf.")] = None,
    like: Annotated[
        PathLike | None, Option("FILE.gguf", "A GGUF of the base, which shows the mapping, and without --to the types.")
    ] = None,
    base: Annotated[
        PathLike | None,
        Option(
            "MODEL",
            "What MODEL was made from: the source of the --like file, a quantized base, or one with the tower or the "
            "draft head that MODEL was saved without.",
        ),
    ] = None,
    base_as: BaseAs = None,
    max_tokens: FitTokens = None,
    context: Context = None,
    any_base: AnyBase = False,
    shard_size: Annotated[
        int | str | None,
        Option("SIZE", f"The most tensor data in one file; by default {DEFAULT_SHARD_SIZE}, or 48GB in a named GGUF."),
    ] = None,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    resume: Resume = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
    ray: Ray = None,
    seed: Seed = DEFAULT_SEED,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.QuantizeResult":
    """Write a model as GGUF for llama.cpp and Ollama, or as fp8 or w4a16 for vLLM and transformers."""
    from regraft.workspace import Workspace

    with Workspace("quantize", locals()) as work:
        from regraft.data.text import listed_texts, name_of, read_texts
        from regraft.inputs import open_gguf, open_model

        rungs = _rungs(_listed(to), _listed(budget), has_template=like is not None)
        name = None if name is None else _checked_name(name, rungs)
        base_as = parse_choice(base_as, BASE_FORMS, "--base-as")
        shard_size = None if shard_size is None else parse_size(shard_size, "--shard-size")
        listed = listed_texts(text)
        if no_self and not listed and any(rung.budget for rung in rungs):
            raise RegraftError("--budget chooses the types on text, so with --no-self it needs --text.")
        require_tokens(DEFAULT_TOKENS if max_tokens is None else max_tokens)
        require_context(context)
        work.add_texts(texts := read_texts(listed))
        opened = open_model(model, any_base=any_base, in_fp32=True, work=work)
        if base_as and not opened.adapters:
            raise RegraftError(f"--base-as rounds the base under an adapter, so write {opened.label}+ADAPTER.")
        opened = work.add_model("model", replace(opened, base_as=base_as), fingerprinted=False)
        original = None if base is None else open_model(base, any_base=any_base, in_fp32=True, work=work)
        if original and like is None and not (original.sources[0].decoded or _has_more(original, opened)):
            raise RegraftError(
                f"{original.label} is not quantized, and has no more tensors than {opened.label}, "
                "so --base has no use without --like."
            )
        template = None if like is None else open_gguf(like)
        for role, reference in (("base", original), ("like", template)):
            if reference:
                work.add_model(role, reference, fingerprinted=False, is_accounted=False)
        work.set_output(output)
        with work.hashing(value for source in opened.sources for value in source.stored):
            from regraft.checkpoint.gguf import GgufModel
            from regraft.quantizing.quantize import quantize_model
            from regraft.views.pages.rendering import chart_for_card

        paths = {role: os.fspath(path) for role, path in (("like", like), ("base", base)) if path}
        options: dict[str, object] = {
            "to": _one_or_all([rung.to for rung in rungs if rung.to]),
            "budget": _one_or_all([rung.budget.size or rung.budget.label for rung in rungs if rung.budget]),
            "base_as": base_as,
            "name": name,
            **paths,
        }
        if listed:
            options |= {"text": list(map(name_of, listed)), "no_self": no_self}
        header = GgufModel.of(template.base) if template else None
        request = QuantizeRequest(rungs, name, texts, not no_self, max_tokens, context, shard_size, header, original)
        return quantize_model(work, opened, request, options, chart_for_card)


def _rungs(types: Sequence[str], budgets: Sequence[int | str], *, has_template: bool) -> list[RungRequest]:
    mixes, sizes = list(dict.fromkeys(map(_checked_type, types))), list(dict.fromkeys(map(_checked_budget, budgets)))
    if not (mixes or sizes or has_template):
        raise RegraftError("Say what to write, such as --to Q4_K_M for llama.cpp, or --to fp8 for vLLM.")
    if folder := next((mix for mix in mixes if mix.islower()), None):
        if has_template or sizes:
            flag = "--like" if has_template else "--budget"
            raise RegraftError(f"{flag} is for writing GGUF, so it does not go with --to {folder}.")
        if len(mixes) > 1:
            raise RegraftError(f"--to {folder} fills a folder by itself, so it goes with no other --to. Run it apart.")
    if len(mixes) == len(sizes) == 1 and mixes[0] in _MIXES:
        return [RungRequest(mixes[0], sizes[0])]
    return [*map(RungRequest, mixes), *(RungRequest(budget=size) for size in sizes)] or [RungRequest()]


def _checked_type(to: str) -> str:
    if (name := _SPELLINGS.get(str(to).strip().upper())) is None:
        raise RegraftError(f"--to must be one of {', '.join(_TYPES)}, not {to!r}.")
    return name


def _checked_budget(budget: int | str) -> SizeBudget:
    if in_bits := re.fullmatch(r"(\d+(?:\.\d+)?) ?bpw", str(budget).strip(), re.IGNORECASE):
        if not (bits := float(in_bits[1])):
            raise RegraftError(f"--budget must be more than {budget}.")
        return SizeBudget(f"{bits:g}bpw", bits=bits)
    if re.fullmatch(r"\d\d?(\.\d+)?", str(budget)):
        raise RegraftError(f"--budget {budget} needs a unit, as in {budget}GB or {budget}bpw.")
    size = parse_size(budget, "--budget")
    return SizeBudget(f"{size}B" if str(budget).isdecimal() else str(budget).replace(" ", "").upper(), size)


def _checked_name(name: str, rungs: Sequence[RungRequest]) -> str:
    """`llama-cli -hf` tells a repository's files apart by their names alone."""
    name = str(name).removesuffix(".gguf")
    if not re.fullmatch(r"\w[\w.-]{0,95}", name, re.ASCII):
        raise RegraftError(
            f"--name goes into the files' names, so it takes up to 96 letters, digits, dots, hyphens and underscores, "
            f"as in my-model-8B, and not {name!r}."
        )
    if word := next((word for word in _NO_MODEL if word in f"{name}-"), None):
        raise RegraftError(f"llama.cpp takes no file with {word!r} in its name for a model. Choose another --name.")
    labels = [rung.budget.label if rung.budget else rung.to for rung in rungs]
    if label := next((one for one in labels if one and f"{one}-".lower() in f"{name}-".lower()), None):
        raise RegraftError(f"Each file gets its type after --name, so leave {label} out of it.")
    return name


def _has_more(base: "Model", model: "Model") -> bool:
    return len(base.base.tensors) > len(model.base.tensors)


def _listed(given: object) -> Sequence[Any]:
    return [] if given is None else given if isinstance(given, list | tuple) else [given]


def _one_or_all(values: Sequence[object]) -> object:
    return values if len(values) > 1 else next(iter(values), None)
