"""What the `sae` commands return."""

from typing import Literal

from regraft.results import Record, Result


class Window(Record):
    text: str
    peak: float
    pieces: list[str]
    """Its tokens as text. Tokens that make up one character are joined."""
    activations: list[float | None]
    """For each piece; None where the max-acts file keeps only the peak."""


class FeatureWindows(Record):
    feature: int
    peak: float
    firing_rate: float | None
    """The share of tokens on which it is active, where the max-acts file says."""
    windows: list[Window]


class Reconstruction(Record):
    """Measured on a sample of windows from across the corpus."""

    tokens: int
    explained_variance: float
    cosine: float


class ScanResult(Result):
    command: Literal["sae scan"] = "sae scan"
    model: str
    sae: str
    text: str
    output: str
    dry_run: bool
    architecture: str
    features: int
    width: int
    module: str
    layer: int | None
    documents: int
    size: int
    """Bytes of max-acts."""
    median_norm: float
    reconstruction: Reconstruction
    files: list[str]
    windows: int = 0
    tokens: int = 0
    """Those that counted: all but the special tokens and the outliers."""
    special_tokens: int = 0
    outliers: int = 0
    duplicates: int = 0
    """Windows that repeat another. With more than 65,536 distinct ones, it is estimated from a sample of them."""
    active_per_token: float = 0
    dead: list[int] = []
    firing_rates: dict[str, int] = {}
    """The number of features for each half decade of firing rate, by the base-10 logarithm of its lower end."""
    samples: list[FeatureWindows] = []
    """A few features, from the most frequent to the rarest."""


class NearDuplicate(Record):
    held_out: int
    train: int
    cosine: float


class BankResult(Result):
    command: Literal["sae bank"] = "sae bank"
    sae: str
    max_acts: str
    output: str
    dry_run: bool
    direction: str
    width: int
    rows: int
    size: int
    features: int
    alive: int
    train_features: int
    eval_features: int
    skipped_short: int
    repeated_targets: int
    """Rows whose feature has the same text in an earlier row."""
    distinct_texts: int
    near_duplicates: list[NearDuplicate]
    """Held-out features, each with the training feature that it is closest to; the closest pairs first."""
    all_pairs_compared: bool
    """If not, pairs were found by hashing, which can miss a few."""
    samples: list[FeatureWindows]


class Metrics(Record):
    """Means over features, each with the best of its texts."""

    norm_act: float
    fired: float
    beat_corpus: float
    unverbalized_frac: float
    unverbalized_p10: float
    rank1_frac: float
    mean_rank: float
    mrr: float
    cosine: float


class FeatureScore(Record):
    feature: int
    text: str
    """The one that activates it most."""
    activation: float
    corpus_peak: float
    rank: int
    cosine: float


class ScoreResult(Metrics, Result):
    command: Literal["sae score"] = "sae score"
    model: str
    sae: str
    bank: str
    module: str
    texts: int
    held_out: int
    outliers: int
    random_cosine: float
    """`cosine` for a random unit vector in place of each feature's direction."""
    control: Metrics | None
    """The same texts, scored for other held-out features drawn at random. None if only one is held out."""
    features: list[FeatureScore]


class ShowResult(Result):
    command: Literal["sae show"] = "sae show"
    sae: str
    max_acts: str
    features: list[FeatureWindows]
