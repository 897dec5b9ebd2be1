"""The files of labelled rows that a command is given. Nothing here imports torch."""

import os
from collections.abc import Sequence

from regraft.calibration.settings import Settings
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.decision import is_decision_model
from regraft.data.tables import DataFile, Row, read_rows
from regraft.errors import RegraftError
from regraft.options import PathLike


def data_files(data: PathLike | Sequence[PathLike]) -> list[DataFile]:
    files = [DataFile.at(argument) for argument in ([data] if isinstance(data, str | os.PathLike) else data)]
    if not files:
        raise RegraftError("--data is needed: labelled rows that the model was not trained on.")
    for place, file in enumerate(files):
        if any(file.path.samefile(other.path) for other in files[:place]):
            raise RegraftError(f"--data names {file.label} twice, so its rows would be judged by their own fit.")
    return files


def rows_for(checkpoint: Checkpoint, files: Sequence[DataFile], settings: Settings) -> list[Row]:
    anchor = "gold" if is_decision_model(checkpoint) else settings.label_column
    return [row for file in files for row in read_rows(file, anchor)]
