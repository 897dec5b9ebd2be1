"""`regraft report`."""

from typing import Annotated, Union

import regraft
from regraft.options import Argument, Option, PathLike, command


@command("regraft report adapter/")
def report(
    source: Annotated[
        Union[PathLike, "regraft.results.Result"],
        Argument("DIR", "A folder that regraft wrote. From Python, also the result of any function."),
    ],
    output: Annotated[
        PathLike | None, Option("FILE", "The page; DIR/report.html by default.", flag="--output -o")
    ] = None,
) -> "regraft.ReportResult":
    """Write an output's verdict and pictures as one HTML page."""
    from regraft.views.report import write_report

    return write_report(source, output)
