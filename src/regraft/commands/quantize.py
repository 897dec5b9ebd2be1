"""`regraft quantize`."""

import os
from dataclasses import replace
from typing import Annotated

import regraft
from regraft.errors import RegraftError
from regraft.options import (
    AUTO,
    BASE_FORMS,
    DEFAULT_SEED,
    DEFAULT_SHARD_SIZE,
    DEFAULT_TOKENS,
    MODEL_FORMS,
    SELF,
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
    ShardSize,
    Texts,
    TrustRemoteCode,
    Workers,
    command,
    parse_choice,
    parse_size,
    require_context,
    require_tokens,
)

_MIXES = ("Q4_0", "Q4_K_S", "Q4_K_M", "Q5_0", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0")
_TYPES = (*_MIXES, "F16", "BF16", "F32", "fp8", "w4a16")
_SPELLINGS = {name.upper(): name for name in _TYPES} | {
    "Q4_K": "Q4_K_M",
    "Q5_K": "Q5_K_M",
    "FP16": "F16",
    "FP32": "F32",
}


@command("regraft quantize base/+adapter/ --to Q4_K_M --text self -o out/")
def quantize(
    model: Annotated[PathLike, Argument("MODEL", MODEL_FORMS)],
    output: Output,
    *,
    to: Annotated[str | None, Option("TYPE", f"{', '.join(_TYPES[:-2])} for GGUF; fp8 or w4a16 for vLLM.")] = None,
    text: Annotated[
        Texts | None, Option("TEXT", f"Fit the rounding to this, and report the KL. {TEXT_FORMS}", repeats=True)
    ] = None,
    budget: Annotated[
        int | str | None, Option("SIZE", "The most that the GGUF may take. Each tensor's type is chosen by its effect.")
    ] = None,
    like: Annotated[
        PathLike | None, Option("FILE.gguf", "A GGUF of the base, which shows the mapping, and without --to the types.")
    ] = None,
    base: Annotated[
        PathLike | None,
        Option("MODEL", "What MODEL was made from: the source of the --like file, or a quantized base."),
    ] = None,
    base_as: BaseAs = None,
    max_tokens: FitTokens = None,
    context: Context = None,
    any_base: AnyBase = False,
    shard_size: ShardSize = DEFAULT_SHARD_SIZE,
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

        to = _checked_type(to, has_budget=budget is not None, has_template=like is not None)
        base_as = parse_choice(base_as, BASE_FORMS, "--base-as")
        budget = None if budget is None else parse_size(budget, "--budget")
        shard_size = parse_size(shard_size, "--shard-size")
        listed = listed_texts(text) or [SELF] * bool(budget)
        require_tokens(DEFAULT_TOKENS if max_tokens is None else max_tokens)
        require_context(context)
        work.add_texts(texts := read_texts(listed))
        opened = open_model(model, any_base=any_base, in_fp32=True, work=work)
        if base_as and not opened.adapters:
            raise RegraftError(f"--base-as rounds the base under an adapter, so write {opened.label}+ADAPTER.")
        opened = work.add_model("model", replace(opened, base_as=base_as), fingerprinted=False)
        original = None if base is None else open_model(base, any_base=any_base, in_fp32=True, work=work)
        if original and like is None and not original.sources[0].decoded:
            raise RegraftError(f"{original.label} is not quantized, so --base has no use without --like.")
        template = None if like is None else open_gguf(like)
        for role, reference in (("base", original), ("like", template)):
            if reference:
                work.add_model(role, reference, fingerprinted=False, is_accounted=False)
        work.set_output(output)
        with work.hashing(value for source in opened.sources for value in source.stored):
            from regraft.checkpoint.gguf import GgufModel
            from regraft.quantizing.quantize import quantize_model
            from regraft.quantizing.request import QuantizeRequest

        paths = {"like": like, "base": base}
        options: dict[str, object] = {"to": to, "budget": budget, "base_as": base_as} | {
            name: os.fspath(path) for name, path in paths.items() if path
        }
        options |= (
            {"text": list(map(name_of, listed)), "max_tokens": max_tokens, "context": context, "seed": seed}
            if texts
            else {}
        )
        header = GgufModel.of(template.base) if template else None
        request = QuantizeRequest(to, texts, max_tokens, context, budget, shard_size, header, original)
        return quantize_model(work, opened, request, options)


def _checked_type(to: str | None, *, has_budget: bool, has_template: bool) -> str | None:
    if to is None:
        if has_budget or has_template:
            return None
        raise RegraftError("Say what to write, such as --to Q4_K_M for llama.cpp, or --to fp8 for vLLM.")
    if (name := _SPELLINGS.get(str(to).strip().upper())) is None:
        raise RegraftError(f"--to must be one of {', '.join(_TYPES)}, not {to!r}.")
    if has_budget and name not in _MIXES:
        raise RegraftError(f"--budget chooses among GGUF's quantized types, so it does not go with --to {name}.")
    if has_template and name.islower():
        raise RegraftError(f"--like is for writing GGUF, so it does not go with --to {name}.")
    return name
