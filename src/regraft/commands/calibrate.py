"""`regraft calibrate`."""

from collections.abc import Sequence
from dataclasses import asdict

from regraft.calibration import temperatures
from regraft.calibration.data import data_files, rows_for
from regraft.calibration.logits import read_logits
from regraft.calibration.results import CalibrateResult, Fitted
from regraft.calibration.settings import Settings
from regraft.calibration.validation import ValidatedFit
from regraft.checkpoint.staging import Target, staged
from regraft.data.tables import DataFile
from regraft.engine.digests import hash_jobs
from regraft.engine.runner import Runner
from regraft.engine.writer import Plan, write
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import dump_json
from regraft.formats.receipt import Entry
from regraft.inputs import open_model
from regraft.options import DEFAULT_SHARD_SIZE, PathLike, parse_size
from regraft.provenance import describe_files, describe_inputs


def calibrate(
    model: PathLike | None = None,
    output: PathLike | None = None,
    *,
    data: PathLike | Sequence[PathLike] = (),
    logits: PathLike | None = None,
    by: str | None = None,
    min_count: int = 40,
    min_temperature: float = 0.05,
    max_temperature: float = 20.0,
    link: str | None = None,
    rule: str = "exact",
    shuffle_options: str | None = None,
    folds: int = 5,
    bins: int = 10,
    text_column: str = "text",
    text_pair_column: str | None = None,
    label_column: str = "label",
    prompt_column: str = "prompt",
    choices_column: str = "choices",
    shard_size: int | str = DEFAULT_SHARD_SIZE,
    any_base: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    workers: int | None = None,
    memory: int | str | None = None,
    seed: int = 0,
    trust_remote_code: bool = False,
) -> CalibrateResult:
    """Fit the temperatures that make a model's probabilities match how often it is right.

    Args:
        model: A text classifier, a causal language model, or a laya or thx01 decision model.
        output: The folder to write: the model with its temperatures, or for `logits` only `calibration.json`.
        data: One or more files of labelled rows: JSON Lines, CSV or Parquet.
        logits: Instead of a model and data, a file of `logits` and `label`. It may also be an `.npz`.
        by: The column whose values are the buckets. By default they are question type and option count.
        min_count: A bucket with fewer questions falls back to its type, and then to the global value.
        min_temperature: The lower bound of the fit.
        max_temperature: The upper bound.
        link: `softmax` or `sigmoid`. By default the head's own; for `logits`, sigmoid where a row has one logit.
        rule: `exact`, or `thx01` for that project's grid, rounding and medians.
        shuffle_options: For decision models, as in `"5:24"`: ask each choice with subsets of this many options.
        folds: For cross-validating the figures. The saved temperatures are fitted on all rows.
        bins: For the calibration error and the reliability curves.
        text_column: The name of that column; likewise the next four.
        text_pair_column: By default `text_pair`, if there is one.
        label_column: It holds a name, an index, or each option's share.
        prompt_column: For a language model.
        choices_column: For a language model.
        shard_size: The most tensor data in one file, in bytes or as in `"2GB"`.
        any_base: Apply a bound adapter to a base other than its own.
        dry_run: Check the model and the rows, and run nothing.
        overwrite: Replace an earlier output.
        device: `auto`, `cpu`, `cuda` or `mps`.
        workers: The number of threads that read and write the weights.
        memory: The most memory to use. The model runs whole, so one that would not fit is refused.
        seed: For the folds, the intervals and the subsets of options.
        trust_remote_code: Run the model's own code.
    """
    settings = Settings.among(locals())
    shard_size = parse_size(shard_size, "--shard-size")
    if output is None:
        raise RegraftError("calibrate needs an output folder.")
    if logits is not None and model is None and not data:
        file = DataFile.at(logits)
        return _from_logits(file, Target.checked(output, (), overwrite=overwrite, also=[file.path]), settings, dry_run)
    if model is None or logits is not None:
        raise RegraftError("Give either MODEL with --data FILE, or --logits FILE alone.")

    files, opened = data_files(data), open_model(model, any_base=any_base)
    target = Target.checked(output, opened.sources, overwrite=overwrite, also=[file.path for file in files])
    rows = rows_for(opened.base, files, settings)
    with Runner(workers, memory) as runner:
        with runner.ahead(hash_jobs(() if dry_run else opened.base.tensors.values())):
            runner.use_torch(device)
            from regraft.calibration.calibrate import FOLDED, calibrated, task_for
            from regraft.models.classes import Classes
            from regraft.models.identity import identify

            classes = Classes(trust_remote_code)
            checkpoint = opened.checkpoint(runner, classes)
            task = task_for(runner, classes, checkpoint, rows, settings)

        def result(fitted: Fitted, notes: list[str], warnings: list[str]) -> CalibrateResult:
            return CalibrateResult(
                **dict(fitted),
                source=checkpoint.label,
                output=target.label,
                dry_run=dry_run,
                notes=[*checkpoint.notes, *notes],
                warnings=[*checkpoint.warnings, *warnings],
            )

        if dry_run:
            return result(task.counts, task.notes, task.warnings)
        with staged(target) as stage:
            task.plan(checkpoint, shard_size).require_space(stage)
            done = calibrated(task, checkpoint)
            written = write(runner, stage, task.plan(done.checkpoint, shard_size))
            inputs = describe_inputs(runner, "model", checkpoint, identify(runner, classes, checkpoint))
            account = [
                Entry(tensor=name, action=FOLDED)
                if name in done.fitted.head
                else Entry(tensor=name, action="copied" if value == opened.base.tensors.get(name) else "merged")
                for name, value in checkpoint.tensors.items()
            ]
            options = asdict(task.settings) | {"shard_size": shard_size, "any_base": any_base, "device": runner.device}
            outcome = result(done.fitted, done.notes, done.warnings)
            written.publish("calibrate", options, inputs + describe_files("data", *files), account, outcome)
            return outcome


def _from_logits(file: DataFile, target: Target, settings: Settings, dry_run: bool) -> CalibrateResult:
    settings.refuse_shuffling()
    scored = read_logits(file, settings)
    fitted = Fitted(kind="logits", rows=len(scored.rows), questions=len(scored.rows))
    if dry_run:
        return CalibrateResult(**dict(fitted), source=file.label, output=target.label, dry_run=True)
    fit = ValidatedFit(scored, settings)
    fitted, warnings = fit.report(fitted)
    result = CalibrateResult(**dict(fitted), source=file.label, output=target.label, dry_run=False, warnings=warnings)
    with Runner(1) as runner, staged(target) as stage:
        written = write(runner, stage, Plan({}, {temperatures.FILE: dump_json(fit.calibration.model_dump())}))
        written.publish("calibrate", asdict(settings), describe_files("logits", file), [], result)
    return result
