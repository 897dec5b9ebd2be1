"""`regraft inspect`."""

from typing import Annotated

import regraft
from regraft.options import MODEL_FORMS, Argument, PathLike, TrustRemoteCode, command


@command("regraft inspect HuggingFaceTB/SmolLM2-135M")
def inspect(
    model: Annotated[PathLike, Argument("MODEL", f"A model or an adapter. {MODEL_FORMS}")],
    *,
    trust_remote_code: TrustRemoteCode = False,
) -> "regraft.InspectResult":
    """Say what a model or an adapter holds, from its headers alone."""
    from regraft.checks.inspect import inspect_model
    from regraft.workspace import Workspace

    with Workspace("inspect", locals() | {"any_base": True, "device": "cpu"}) as work:
        return inspect_model(work, model)
