"""`regraft sae show`."""

from collections.abc import Sequence

import numpy as np

from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.options import PathLike
from regraft.sae.opening import open_max_acts, open_sae, open_tokenizer, require_at_least
from regraft.sae.results import ShowResult


def sae_show(
    sae: PathLike,
    max_acts: PathLike,
    *,
    tokenizer: PathLike,
    feature: int | Sequence[int],
    top: int = 8,
    trust_remote_code: bool = False,
) -> ShowResult:
    """The windows that activate a feature most, with each token's activation.

    Args:
        sae: The SAE's file or folder.
        max_acts: What `sae_scan` wrote, or a max-acts file in either of maemm's layouts.
        tokenizer: The model that was scanned. Only its tokenizer is read.
        feature: One feature, or several.
        top: The most windows for each.
        trust_remote_code: Run the tokenizer's own code.
    """
    require_at_least(1, top=top)
    files, source, tokens = open_sae(sae), open_max_acts(max_acts), open_tokenizer(tokenizer)
    features, total = np.ravel(feature).tolist(), files.layout.features
    if absent := [own for own in features if not 0 <= own < total]:
        raise RegraftError(f"{files.label} has no feature {absent[0]}: its {total:,} features are 0 to {total - 1}.")
    with Runner() as runner:
        runner.use_torch("cpu")
        from regraft.sae.autoencoder import fingerprint_of
        from regraft.sae.maxacts import MaxActs, require_same_sae
        from regraft.sae.vocabulary import Vocabulary

        windows = MaxActs.checked(source, files)
        if windows.origin.sae_fingerprint:
            require_same_sae(windows.origin, windows.label, fingerprint_of(runner, files.layout), files.label)
    vocabulary = Vocabulary.load(tokens, trust_remote_code)
    found = [windows.windows_of(own, top, vocabulary) for own in features]
    return ShowResult(sae=files.label, max_acts=windows.label, features=found)
