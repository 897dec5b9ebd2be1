"""The `regraft adapter` commands."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

import regraft
from regraft.errors import RegraftError
from regraft.options import (
    AUTO,
    DEFAULT_SEED,
    Adapter,
    AnyBase,
    Argument,
    Base,
    BaseText,
    Context,
    Device,
    DryRun,
    FactorDType,
    FitTexts,
    FitTokens,
    Memory,
    Option,
    Output,
    Overwrite,
    PathLike,
    Portable,
    Resume,
    Seed,
    Switch,
    TrustRemoteCode,
    Workers,
    command,
    parse_choice,
    parse_dtype,
    parse_rank,
    parse_weights,
)

RUNTIMES = ("vllm", "llama.cpp", "diffusers", "comfyui")
FORMATS = ("peft", "gguf", "diffusers", "kohya", "comfyui")


@command("regraft adapter combine style/ toxic/ --weights 1,-0.5 -o combined/")
def adapter_combine(
    adapters: Annotated[Sequence[PathLike], Argument("ADAPTER...", "Adapters for one base.", repeats=True)],
    output: Output,
    *,
    weights: Annotated[
        str | Sequence[float] | None,
        Option("W,W...", "One for each adapter; 1 by default. In a fit, how much each counts."),
    ] = None,
    rank: Annotated[int | None, Option("N", "Cut the sum down to this rank.")] = None,
    base: Annotated[PathLike | None, Option("MODEL", "The adapters' base, which a fit needs.")] = None,
    text: FitTexts = None,
    base_text: BaseText = None,
    fit: Annotated[str | None, Option("layers|full", "Refit each layer; then distil, which is the default.")] = None,
    max_tokens: FitTokens = None,
    context: Context = None,
    dtype: FactorDType = None,
    any_base: AnyBase = False,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    resume: Resume = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
    seed: Seed = DEFAULT_SEED,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.RewriteResult":
    """Write the exact weighted sum of adapters, or with --text one adapter that is fitted to keep each one's skill."""
    from regraft.inputs import open_model
    from regraft.merging.recipes.fitting import fit_arguments, parse_importances, teacher_texts
    from regraft.workspace import Workspace

    if isinstance(adapters, str | os.PathLike) or not adapters:
        raise RegraftError("adapter combine takes a list of adapters.")
    numbers, rank, dtype = parse_weights(weights, len(adapters)), parse_rank(rank), parse_dtype(dtype) or "float32"
    asked = fit_arguments(text, base_text, parse_choice(fit, ("layers", "full"), "--fit"), max_tokens, context)
    if (asked is None) != (base is None):
        raise RegraftError("A fit needs both --base and one --text for each adapter. The exact sum needs neither.")
    with Workspace("adapter combine", locals()) as work:
        opened = [work.open_adapter("adapter", argument) for argument in adapters]
        if asked and base is not None:
            options = asked.options.model_copy(update={"importances": parse_importances(weights, len(opened))})
            model = work.add_model("base", open_model(base, any_base=any_base), is_accounted=False)
            texts = teacher_texts([adapter.label for adapter in opened], model.label, replace(asked, options=options))
            work.add_texts(one.text for one in texts)
        work.set_output(output)
        work.use_torch()
        from regraft.lora.combine import AdapterFit, Cut, combine_adapters

        fitting = None
        if asked:
            from regraft.merging.fit.adapter import fit_adapter

            run = partial(fit_adapter, work, work.load(model), opened, texts, options)
            fitting = AdapterFit(run, {"fit": options.model_dump(), "seed": seed})
            numbers = [1 / len(opened)] * len(opened)
        return combine_adapters(work, "adapter combine", opened, numbers, Cut(rank, None, dtype), fit=fitting)


@command("regraft adapter resize adapter/ --energy 0.95 -o smaller/")
def adapter_resize(
    adapter: Adapter,
    output: Output,
    *,
    rank: Annotated[int | None, Option("N", "The most that any module keeps.")] = None,
    energy: Annotated[float | None, Option("X", "Or: the share of its energy that each keeps.")] = None,
    portable: Portable = False,
    dtype: FactorDType = None,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    device: Device = AUTO,
    workers: Workers = None,
    memory: Memory = None,
) -> "regraft.RewriteResult":
    """Write an adapter at a lower rank, or in the form that every runtime reads."""
    from regraft.workspace import Workspace

    if rank is not None and energy is not None:
        raise RegraftError("Give --rank or --energy, not both.")
    if rank is None and energy is None and not portable and dtype is None:
        raise RegraftError("There is nothing to do. Give --rank, --energy, --portable or --dtype.")
    if energy is not None and not 0 < energy <= 1:
        raise RegraftError(f"--energy must be above 0 and at most 1, such as 0.95, not {energy}.")
    rank, dtype = parse_rank(rank), parse_dtype(dtype) or "float32"
    with Workspace("adapter resize", locals()) as work:
        opened = work.open_adapter("adapter", adapter)
        work.set_output(output)
        work.use_torch()
        from regraft.lora.combine import Cut, combine_adapters

        return combine_adapters(work, "adapter resize", [opened], [1.0], Cut(rank, energy, dtype), portable=portable)


@command("regraft adapter convert pipeline/ style.safetensors --to diffusers -o converted/")
def adapter_convert(
    base: Base,
    adapter: Adapter,
    output: Output,
    *,
    to: Annotated[str, Option("|".join(FORMATS), "The format to write.", required=True)],
    dtype: Annotated[str | None, Option("fp32|fp16|bf16", "That of the factors; by default none loses bits.")] = None,
    any_base: AnyBase = False,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    workers: Workers = None,
    memory: Memory = None,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.ConvertResult":
    """Write an adapter in another format. The base says what its modules are called."""
    from regraft.inputs import open_model
    from regraft.workspace import Workspace

    chosen, dtype = str(parse_choice(str(to), FORMATS, "--to")), parse_dtype(dtype)
    with Workspace("adapter convert", locals() | {"device": "cpu"}) as work:
        model = work.add_model("base", open_model(base, any_base=any_base), is_accounted=False)
        opened = work.open_adapter("adapter", adapter)
        work.set_output(output)
        work.use_torch()
        from regraft.lora.convert import convert_adapter

        return convert_adapter(work, work.load(model), opened, chosen, dtype)


@command("regraft adapter bind base/ adapter/ -o bound/")
def adapter_bind(
    base: Base,
    adapter: Adapter,
    output: Output,
    *,
    any_base: Annotated[bool, Switch("Bind it even if it is bound to another base.")] = False,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    workers: Workers = None,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.BindResult":
    """Copy an adapter, adding the fingerprint of its base."""
    from regraft.inputs import open_model
    from regraft.lora.check import bind_adapter
    from regraft.workspace import Workspace

    with Workspace("adapter bind", locals() | {"device": "cpu"}) as work:
        model = work.add_model("base", open_model(base, any_base=any_base), is_accounted=False)
        opened = work.open_adapter("adapter", adapter)
        work.set_output(output)
        return bind_adapter(work, model, opened)


@command("regraft adapter check base/ adapter/ --for vllm")
def adapter_check(
    base: Base,
    adapter: Adapter,
    *,
    runtime: Annotated[
        str | None, Option("|".join(RUNTIMES), "Also say what this would refuse or ignore.", flag="--for")
    ] = None,
    workers: Workers = None,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.CheckResult":
    """Check an adapter's structure, its values, and that BASE is its base. Exits with 1 on a fault."""
    from regraft.lora.check import check_adapter
    from regraft.workspace import Workspace

    runtime = parse_choice(runtime, RUNTIMES, "--for")
    with Workspace("adapter check", locals() | {"device": "cpu"}) as work:
        return check_adapter(work, work.open_model("base", base), adapter, runtime)
