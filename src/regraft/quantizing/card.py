"""The model card of a quantized model. It tells how much text a fit had, and nothing of what that was."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from regraft import wording
from regraft.checkpoint import cards
from regraft.checkpoint.checkpoint import Source
from regraft.checkpoint.lineage import Lineage, lineage_of, name_of, names_of
from regraft.exporting.export import Export
from regraft.exporting.gguf.about import NAME
from regraft.exporting.gguf.export import GgufExport
from regraft.exporting.ollama.modelfile import MODELFILE
from regraft.fitting.results import FitReport
from regraft.options import SELF
from regraft.quantizing.request import UNNAMED
from regraft.quantizing.results import QuantizeResult, top1_agreement

CHART = "kl_by_size.svg"
_RANKING = 4
_RELATIONS = {"finetune": "a fine-tune of ", "merge": "made from "}


def quantized_card(
    result: QuantizeResult,
    sources: Sequence[Source],
    export: Export,
    name: str | None,
    ollama_limits: Sequence[str],
    *,
    has_chart: bool,
) -> bytes:
    lineage, title = lineage_of(sources, "quantized"), name or _title(sources, export)
    fit = result.fit if result.fit and result.fit.steps else None
    if isinstance(export, GgufExport):
        lineage = replace(lineage, task=_task(result, export))
        form, tags, library = "GGUF", ["gguf", *["imatrix"] * bool(result.imatrix)], "gguf"
        sections = [*_files(result, fit, has_chart), *_running(result, lineage, name), *ollama_limits]
    else:
        form, tags, library = result.to, ["compressed-tensors", result.to], "transformers"
        sections = list(_serving(result, fit))
    opening = f"{_subject(lineage)}, quantized by regraft. {cards.RECEIPT_LINE}."
    return cards.card(f"{title} {form}" if form not in title else title, lineage, tags, library, [opening, *sections])


def _title(sources: Sequence[Source], export: Export) -> str:
    """A recipe's own name, or else the base's and its adapters'."""
    names = names_of(sources)
    if names:
        return names[0] if name_of(sources[0]) and not sources[0].weights else " + ".join(names)
    stated = export.about[NAME] if isinstance(export, GgufExport) else export.checkpoint.config.get("model_type")
    return str(stated or UNNAMED)


def _subject(lineage: Lineage) -> str:
    if not lineage.base_models:
        return "This is a model"
    return f"This is {_RELATIONS.get(str(lineage.relation), '')}{', '.join(map(cards.hub_link, lineage.base_models))}"


def _task(result: QuantizeResult, export: GgufExport) -> str:
    if pooling := export.fields.get(f"{result.architecture}.pooling_type"):
        return "text-ranking" if pooling == _RANKING else "feature-extraction"
    return "image-text-to-text" if result.mmproj else "text-generation"


def _files(result: QuantizeResult, fit: FitReport | None, has_chart: bool) -> Iterator[str]:
    rows = []
    for file in sorted(result.files, key=lambda file: file.size):
        link = f"[{file.file}]({file.file})" + (f" and {len(file.parts) - 1} more" if file.parts[1:] else "")
        figures = _figures(file.fit).values() if fit and file.fit else ()
        rows.append([link, wording.size(file.size), f"{file.bits_per_weight:.2f}", *figures])
    yield "## Files"
    yield cards.table(["File", "Size", "Bits a weight", *(_figures(fit) if fit else ())], rows)
    if has_chart:
        yield f"![How close each file is to the unquantized model, against its size]({CHART})"
    if fit:
        yield _method(fit)
    if result.mmproj:
        yield f"Each of them reads images with [{result.mmproj}]({result.mmproj})."
    if result.imatrix:
        yield f"[{result.imatrix}]({result.imatrix}) is an importance matrix, for `llama-quantize --imatrix`."


def _figures(fit: FitReport) -> dict[str, str]:
    measure, agreement = "1 − cosine" if fit.measure == "cosine" else "KL divergence", top1_agreement(fit)
    figures = {measure: f"{fit.final.divergence or 0:.3g}"}
    return figures if agreement is None else figures | {"Top-1 agreement": f"{agreement:.1%}"}


def _method(fit: FitReport) -> str:
    kinds = dict.fromkeys(
        "the model's own" if text.source.startswith(SELF) else "the publisher's" for text in fit.texts
    )
    return (
        f"The rounding was fitted to {sum(text.tokens for text in fit.texts):,} tokens of {' and '.join(kinds)} text, "
        "less a part that was held out. On that part the figures compare with the unquantized model."
    )


def _running(result: QuantizeResult, lineage: Lineage, name: str | None) -> Iterator[str]:
    first = result.files[0]
    program = {"text-ranking": "llama-server --reranking", "feature-extraction": "llama-server --embeddings"}.get(
        str(lineage.task), "llama-cli" if result.has_chat_template else "llama-completion"
    )
    lines = [f"{program} -m {first.file}" + (f" --mmproj {result.mmproj}" if result.mmproj else "")]
    if first.label in first.file:
        lines.append(f"{program} -hf OWNER/REPOSITORY:{first.label}    # straight from the Hub")
    yield "## Running it"
    yield "With [llama.cpp](https://github.com/ggml-org/llama.cpp):"
    yield cards.code_block("\n".join(lines), "sh")
    if lineage.task != "text-ranking":
        model = (name or "my-model").lower()
        yield "With [Ollama](https://ollama.com):"
        text = ' "Some text"' if lineage.task == "feature-extraction" else ""
        yield cards.code_block(f"ollama create {model} -f {MODELFILE}\nollama run {model}{text}", "sh")


def _serving(result: QuantizeResult, fit: FitReport | None) -> Iterator[str]:
    figures = _figures(fit) if fit else {}
    yield cards.table(
        ["Type", "Bits a weight", *figures], [[result.to, f"{result.bits_per_weight:.2f}", *figures.values()]]
    )
    if fit:
        yield _method(fit)
    yield "## Running it"
    yield cards.code_block("vllm serve OWNER/REPOSITORY", "sh")
    yield "transformers loads it too, if `compressed-tensors` is installed."
