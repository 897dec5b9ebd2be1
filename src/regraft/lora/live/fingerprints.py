"""`regraft.fingerprint`."""

import os

from torch import nn

from regraft.engine.runner import Runner
from regraft.formats.fingerprint import Fingerprint
from regraft.inputs import open_model
from regraft.lora.live.base import LiveBase
from regraft.lora.live.inventory import base_tensors
from regraft.models import identity
from regraft.models.classes import Classes
from regraft.models.view import view_of
from regraft.options import PathLike


def fingerprint(model: PathLike | nn.Module, *, trust_remote_code: bool = False) -> Fingerprint:
    """Which model this is, for a stored model or a live one. That of a PEFT model is its base's.

    Resharding, saving again, loading and a lossless upcast all leave it the same.
    """
    with Runner() as runner:
        runner.use_torch("cpu")
        if not isinstance(model, str | os.PathLike):
            return LiveBase(runner, *base_tensors(model)).fingerprint
        classes = Classes(trust_remote_code)
        checkpoint = open_model(model).checkpoint(runner, classes)
        return identity.fingerprint(runner, view_of(runner, checkpoint, classes.own(checkpoint)))
