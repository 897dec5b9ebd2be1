"""The figures of fits in receipts from before all commands gave them in one form, as that form."""

from contextlib import suppress
from typing import Any

from regraft.formats.jsonfiles import Json


def with_current_fit(result: Json, options: Json) -> Json:
    """A result that is not as it should be is left for its own validation to refuse."""
    with suppress(TypeError, LookupError, AttributeError, ArithmeticError):
        if fit := _fit_in(result, options):
            return result | {"fit": fit}
    return result


def _fit_in(result: Json, options: Json) -> Json | None:
    if held_out := result.get("held_out"):
        steps = [
            _step("plain", [{"divergence": held_out["nearest_kl"]}]),
            _step("gptq", [{"divergence": held_out["kl"]}]),
        ]
        text = _text(result["model"], options["text"], 0, held_out["tokens"] + held_out["fitted_tokens"])
        return {"texts": [text], "steps": steps if held_out["kl"] < held_out["nearest_kl"] else steps[:1]}
    if compared := result.get("comparison"):
        kl, agreement = compared.get("kl"), compared.get("top1_agreement") or {}
        score = (
            {"divergence": kl["value"], "interval": (kl["low"], kl["high"])}
            if kl
            else {"divergence": 1 - compared["cosine"]["value"]}
        )
        text = _text(result["tuned"], options["text"], compared["passages"], compared["predictions"])
        step = _step("full", [score | {"top1_agreement": agreement.get("value")}])
        return {"measure": "kl" if kl else "cosine", "texts": [text], "steps": [step]}
    if experts := [expert for expert in result.get("experts", ()) if expert.get("fit")]:
        for expert in experts:
            expert["routed"] = expert["fit"]["routed"]
        scores = [{"divergence": one["fit"]["kl"], "exact": one["fit"].get("exact")} for one in experts]
        texts = [_text(one["model"], one["fit"]["text"], one["fit"]["held_out"], 0) for one in experts]
        return {
            "texts": texts,
            "steps": [_step("layers" if result["shared_layers"] == "fitted" else "routers", scores)],
        }
    if (fit := result.get("fit")) and any("is_lost" in text for text in fit["texts"]):
        # Those verdicts had no intervals, so only a loss is taken over.
        return dict(fit, texts=[text | {"verdict": "lost" if text["is_lost"] else "unclear"} for text in fit["texts"]])
    return None


def _text(teacher: str, source: str, held_out: int, tokens: int) -> Json:
    return {"teacher": teacher, "source": source, "passages": held_out, "held_out": held_out, "tokens": tokens}


def _step(name: str, scores: list[dict[str, Any]]) -> Json:
    return {"name": name, "scores": scores, "divergence": sum(score["divergence"] for score in scores) / len(scores)}
