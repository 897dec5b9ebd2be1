"""`regraft verify`."""

from collections.abc import Sequence
from typing import Annotated

import regraft
from regraft.options import Argument, PathLike, Workers, command


@command("regraft verify adapter/ base/ tuned/")
def verify(
    folder: Annotated[PathLike, Argument("DIR", "A folder that regraft wrote.")],
    inputs: Annotated[
        Sequence[PathLike], Argument("[INPUT]...", "Any of its inputs, to check them as well.", repeats=True)
    ] = (),
    *,
    workers: Workers = None,
) -> "regraft.VerifyResult":
    """Check an output against its receipt. Exits with 1 if they differ."""
    from regraft.checks.verify import verify_output
    from regraft.workspace import Workspace

    with Workspace("verify", locals()) as work:
        return verify_output(work.runner, folder, inputs)
