"""The planner behind `adapter combine` and `adapter resize`: a weighted sum of adapters, as a new adapter."""

import math
import re
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Literal

from regraft import wording
from regraft.adapters.adapted import Form
from regraft.adapters.adapter import PREFIX, TOKEN_ROWS, Adapter, unwrapped
from regraft.checkpoint.folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from regraft.checkpoint.staging import Target, staged
from regraft.engine.digests import same_values
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.engine.writer import Plan
from regraft.errors import refuse_if
from regraft.formats.jsonfiles import Json, dump_json
from regraft.formats.peft_config import NO_TARGETS, PEFT_VERSION, TASK_HEADS, has_suffix, rank_pattern
from regraft.formats.receipt import Entry
from regraft.formats.sidecar import EXTRA_TENSORS, SIDECAR, Sidecar
from regraft.inputs import open_adapter
from regraft.lora.editing.summing import Cut, Sum, add_terms, weighted_sum
from regraft.lora.editing.terms import Term, terms_of
from regraft.lora.lowrank import LowRank
from regraft.lora.results import ModuleRank, RewriteResult
from regraft.options import PathLike, parse_dtype, parse_rank
from regraft.provenance import describe_inputs
from regraft.tensors.derived import Computed
from regraft.tensors.spec import Spec
from regraft.tensors.value import Value

# Without the base, an output head is known only by its name.
_HEADS = ("lm_head", "embed_out", "proj_out", "classifier", "score")


class Rewrite:
    def __init__(
        self, runner: Runner, adapters: Sequence[Adapter], weights: Sequence[float], portable: bool, summary: str
    ) -> None:
        self.runner, self.adapters, self.weights, self.portable = runner, adapters, weights, portable
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.terms: dict[str, list[Term]] = {}
        for adapter, weight in zip(adapters, weights, strict=True):
            for path, term in terms_of(adapter, summary).items():
                self.terms.setdefault(path, []).append(replace(term, scale=weight * term.scale))
        self._check_compatible()
        self.whole = self._summed([{unwrapped(key): own for key, own in one.whole.items()} for one in adapters])
        self.extra = self._summed([one.extra for one in adapters])
        self.token_rows = self._summed([one.token_rows for one in adapters])
        self.left_out = self._leave_out() if portable else []
        if not (self.terms or self.whole or self.token_rows):
            self.problems.append("It has no linear layers, so --portable leaves nothing.")
        refuse_if(self.problems, summary)
        self.changes: dict[str, LowRank] = {}
        self.sums: dict[str, Sum] = {}
        self._was_cut = False

    def compute(self, cut: Cut, scratch: Path) -> None:
        sizes = {
            path: sum(own.factors.a.spec.numel + own.factors.b.spec.numel for own in terms)
            for path, terms in self.terms.items()
        }
        # It holds the factors, and some six copies of them in fp64.
        jobs = {
            path: Job(add_terms, (path, tuple(terms), cut, scratch), 4 * sizes[path], 52 * sizes[path])
            for path, terms in self.terms.items()
        }
        self.runner.require_room("Adding the factors", max((job.need for job in jobs.values()), default=0))
        self._was_cut = bool(cut.rank or cut.energy)
        self.sums = self.runner.run_keyed("Adding", jobs)
        changes = {
            path: LowRank(Form.EXPERTS if terms[0].experts > 1 else Form.PLAIN, terms[0].shape, self.sums[path].parts)
            for path, terms in self.terms.items()
        }
        # PEFT's keys cannot tell one module's parameters apart, so those share a rank.
        shared: Counter[str] = Counter()
        for path, change in changes.items():
            group = "" if self.portable else unwrapped(path)
            shared[group] = max(shared[group], change.rank)
        self.changes = {
            path: replace(change, least_rank=shared["" if self.portable else unwrapped(path)])
            for path, change in changes.items()
        }

    def plan(self) -> Plan:
        tensors: dict[str, Value] = {}
        for path, change in self.changes.items():
            names = ("lora_A.weight", "lora_B.weight")
            if self.terms[path][0].factors.for_embedding:
                names = ("lora_embedding_A", "lora_embedding_B")
            tensors |= {f"{path}.{name}": value for name, value in zip(names, change.packed(), strict=True)}
            tensors |= {f"{path}.lora_B.bias": self._bias(path)} if self._has_bias else {}
        depths = Counter(map(unwrapped, self.changes))
        for name, value in self.whole.items():
            owner, _, parameter = name.rpartition(".")
            tensors[".".join(filter(None, [owner, *["base_layer"] * depths[owner], parameter]))] = value
        tensors |= {path + TOKEN_ROWS: rows for path, rows in self.token_rows.items()}
        weights = {ADAPTER_WEIGHTS: {PREFIX + key: value for key, value in tensors.items()}}
        is_complete = not self.left_out
        files = next((one.files for one in self.adapters if one.files and is_complete), {})
        own = {ADAPTER_CONFIG: dump_json(self._config()), SIDECAR: self._sidecar(is_complete).as_file()}
        return Plan(weights | ({EXTRA_TENSORS: self.extra} if self.extra else {}), {**files, **own})

    def modules(self) -> list[ModuleRank]:
        return [
            ModuleRank(name=path, rank=self.changes[path].rank, error=relative_error([found]))
            for path, found in self.sums.items()
        ]

    def account(self) -> list[Entry]:
        return [
            *(Entry(tensor=path, action="factored") for path in self.changes),
            *(Entry(tensor=name, action="carried") for name in (*self.whole, *self.token_rows, *self.extra)),
            *(Entry(tensor=name, action="dropped", reason="left out by --portable") for name in self.left_out),
        ]

    def _check_compatible(self) -> None:
        adapters = self.adapters
        for path, terms in self.terms.items():
            if len({(term.shape, term.factors.for_embedding) for term in terms}) > 1:
                self.problems.append(f"{path} has another shape in each adapter, so they are for different bases.")
            elif len({term.parameters for term in terms}) > 1:
                self.problems.append(f"The adapters target different parameters of {unwrapped(path)}.")
            elif any(one.config.saves(unwrapped(path)) for one in adapters):
                self.problems.append(f"One adapter stores {path} whole and another gives it a LoRA.")
        bound = [one for one in adapters if one.sidecar.base]
        for other in bound[1:]:
            if differing := _differing_bases(bound[0], other):
                names = wording.listing(differing, 2)
                self.problems.append(f"{bound[0].label} and {other.label} are bound to bases that differ in {names}.")
        agreeing: dict[str, set[str | None]] = {
            "task_type": {one.config.task_type for one in adapters},
            "trainable_token_indices": {str(one.config.trainable_token_indices or "") for one in adapters},
        }
        self.problems += [f"Their {field} differs." for field, found in agreeing.items() if len(found - {None, ""}) > 1]
        if len(bound) < len(adapters) and len({one.config.base_model_name_or_path for one in adapters} - {None}) > 1:
            self.warnings.append("The adapters name different bases. Make sure that those are the same model.")
        if len(bringing := [one.label for one in adapters if one.files or one.sidecar.config]) > 1:
            self.warnings.append(f"Several adapters bring a tokenizer or config. The first's are kept: {bringing[0]}.")
        if any(one.sidecar.patch for one in adapters):
            self.warnings.append("The exact patch holds only for the original factors, so the output has none.")

    def _summed(self, tensors: list[Mapping[str, Value]]) -> dict[str, Value]:
        """Whole tensors replace the base's. Their changes add up without the base only if their weights sum to 1."""
        summed = {}
        for name in dict.fromkeys(name for own in tensors for name in own):
            values, weights = zip(
                *((own[name], w) for own, w in zip(tensors, self.weights, strict=True) if name in own), strict=True
            )
            jobs = [Job(same_values, (values[0], other), other.spec.nbytes) for other in values[1:]]
            is_same = all(self.runner.run("Comparing", jobs))
            # PEFT saves an adapted embedding's untouched weight beside its factors.
            is_copy = name.endswith(".weight") and name.removesuffix(".weight") in self.terms
            if is_same and (is_copy or math.isclose(sum(weights), 1)):
                summed[name] = values[0]
            elif (
                math.isclose(sum(weights), 1)
                and len({own.spec.shape for own in values}) == 1
                and values[0].spec.is_float
            ):
                summed[name] = Computed(values[0].spec, weighted_sum, values, (weights, values[0].spec.dtype, name))
            else:
                self.problems.append(
                    f"{name} is stored whole, so it can be combined only under weights that sum to 1 "
                    f"(here {sum(weights):g}), and in one shape. `adapter resize --portable` leaves it out."
                )
        return summed

    def _leave_out(self) -> list[str]:
        kept = {
            path: terms
            for path, terms in self.terms.items()
            if len(terms[0].shape) == 2
            and not (terms[0].factors.for_embedding or terms[0].parameters or has_suffix(path, _HEADS))
        }
        left_out = [*(path for path in self.terms if path not in kept), *self.whole, *self.token_rows, *self.extra]
        left_out += [f"{path}.lora_B.bias" for path, terms in kept.items() if terms[0].factors.bias]
        self.terms, self.whole, self.token_rows, self.extra = kept, {}, {}, {}
        if left_out:
            names = wording.listing(dict.fromkeys(map(wording.without_indexes, left_out)))
            self.warnings.append(f"--portable left out {wording.count(len(left_out), 'tensor')}: {names}.")
        return left_out

    @property
    def _has_bias(self) -> bool:
        return not self.portable and any(one.config.lora_bias for one in self.adapters)

    def _bias(self, path: str) -> Value:
        """PEFT wants a bias on every module or on none."""
        terms = [term for term in self.terms[path] if term.factors.bias]
        spec = Spec("float32", self.terms[path][0].shape[:1])
        refuse_if([f"Only some give {path} a LoRA bias."] * (not terms), "The adapters cannot be combined")
        inputs = tuple(term.factors.bias for term in terms if term.factors.bias)
        return Computed(spec, weighted_sum, inputs, (tuple(term.scale for term in terms), spec.dtype, path))

    def _config(self) -> Json:
        configs = [one.config for one in self.adapters]

        def first(field: str) -> object:
            return next((getattr(config, field) for config in configs if getattr(config, field)), None)

        stacks = {unwrapped(path): own.rank for path, own in self.changes.items() if self.terms[path][0].parameters}
        layers = {path: own.rank for path, own in self.changes.items() if not self.terms[path][0].parameters}
        usual = Counter([*layers.values(), *stacks.values()] or [1]).most_common(1)[0][0]
        pattern = {rf"^{re.escape(owner)}\.\w+": rank for owner, rank in stacks.items()} | rank_pattern(layers, usual)
        task, biases = first("task_type"), {config.bias for config in configs} - {"none"}
        saved = list(dict.fromkeys(name for config in configs for name in config.saved_by_name))
        parameters = sorted({name for terms in self.terms.values() for name in terms[0].parameters})
        config = {
            "peft_type": "LORA",
            "peft_version": PEFT_VERSION,
            **{field: first(field) for field in ("base_model_name_or_path", "revision", "auto_mapping")},
            "task_type": None if self.portable and task in TASK_HEADS else task,
            "inference_mode": True,
            "r": usual,
            "lora_alpha": usual,
            "lora_dropout": 0.0 if stacks else configs[0].lora_dropout,
            "rank_pattern": pattern,
            "alpha_pattern": pattern,
            "target_modules": list(layers) or ([] if stacks else NO_TARGETS),
            "target_parameters": parameters or None,
            "fan_in_fan_out": not stacks
            and any((config.model_extra or {}).get("fan_in_fan_out") for config in configs),
        }
        if self.portable:
            return config
        return config | {
            "modules_to_save": saved or None,
            "trainable_token_indices": first("trainable_token_indices"),
            "bias": "none" if not biases else biases.pop() if len(configs) == 1 else "all",
            "lora_bias": self._has_bias,
            # Without it each side of a tie keeps the tensors that it is given, which is always right.
            "ensure_weight_tying": all(config.ensure_weight_tying for config in configs) and not self._was_cut,
        }

    def _sidecar(self, is_complete: bool) -> Sidecar:
        sidecars = [one.sidecar for one in self.adapters]
        binding = next((sidecar.base for sidecar in sidecars if sidecar.base), None)
        return Sidecar(
            model_class=next((sidecar.model_class for sidecar in sidecars if sidecar.model_class), None),
            config=next((sidecar.config for sidecar in sidecars if sidecar.config and is_complete), None),
            overwrites=[name for name in self.whole if any(name in sidecar.overwrites for sidecar in sidecars)],
            extra_tensors=list(self.extra),
            base=binding.model_copy(update={"seal": None}) if binding else None,
        )


def relative_error(sums: Sequence[Sum]) -> float:
    energy = sum(found.energy for found in sums)
    return math.sqrt(sum(found.residual for found in sums) / energy) if energy else 0.0


def _differing_bases(first: Adapter, second: Adapter) -> list[str]:
    """The tensors that both fingerprints list, that neither adapter replaces, and that differ."""
    replaced = {unwrapped(key) for one in (first, second) for key in one.whole}
    tables = [
        [own.tensors for own in (one.sidecar.base.fingerprint, one.sidecar.base.origin) if own]
        for one in (first, second)
        if one.sidecar.base
    ]
    found = (
        [name for name in a if name in b and a[name] != b[name] and name not in replaced]
        if a.keys() & b.keys()
        else [*a]
        for a in tables[0]
        for b in tables[1]
    )
    return min(found, key=len)


def rewrite_adapters(
    command: Literal["adapter combine", "adapter resize"],
    arguments: Sequence[PathLike],
    weights: list[float],
    output: PathLike,
    rank: int | None,
    energy: float | None,
    portable: bool,
    dtype: str | None,
    dry_run: bool,
    overwrite: bool,
    device: str,
    workers: int | None,
    memory: int | str | None,
) -> RewriteResult:
    rank, dtype = parse_rank(rank), parse_dtype(dtype) or "float32"
    adapters = [open_adapter(argument) for argument in arguments]
    target = Target.checked(output, [own for one in adapters for own in one.checkpoint.sources], overwrite=overwrite)
    from regraft.engine.writer import write
    from regraft.lora.editing.summing import Cut

    with ExitStack() as stack:
        stage = None if dry_run else stack.enter_context(staged(target))
        scratch = stage.scratch if stage else Path(stack.enter_context(tempfile.TemporaryDirectory()))
        runner = stack.enter_context(Runner(workers, memory))
        runner.use_torch(device)
        inputs = [found for one in adapters for found in describe_inputs(runner, "adapter", one.checkpoint)]
        rewrite = Rewrite(runner, adapters, weights, portable, f"{command} cannot go ahead")
        rewrite.compute(Cut(rank, energy, dtype), scratch)
        plan, modules = rewrite.plan(), rewrite.modules()
        result = RewriteResult(
            command=command,
            adapters=[one.label for one in adapters],
            weights=weights,
            output=target.label,
            dry_run=dry_run,
            size=plan.nbytes,
            error=relative_error(list(rewrite.sums.values())),
            worst_error=max((module.error for module in modules), default=0.0),
            modules=modules,
            carried=[*rewrite.whole, *rewrite.token_rows, *rewrite.extra],
            left_out=rewrite.left_out,
            notes=[note for one in adapters for note in one.checkpoint.notes],
            warnings=rewrite.warnings,
        )
        if stage:
            options = {"weights": weights, "rank": rank, "energy": energy, "portable": portable, "dtype": dtype}
            write(runner, stage, plan).publish(command, options, inputs, rewrite.account(), result)
        return result
