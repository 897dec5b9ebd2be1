"""What transplant and audit return."""

from typing import Literal

from regraft.results import Estimate, Record, Result

Status = Literal["pass", "warn", "fail"]


class Check(Record):
    name: str
    status: Status
    message: str
    tensor: str | None = None
    count: int | None = None
    """The number of rows, tokens or tensors that the message is about."""
    examples: list[str] = []

    @property
    def sentence(self) -> str:
        where = f"{self.tensor}: " if self.tensor else ""
        more = ", ..." if (self.count or 0) > len(self.examples) else ""
        return f"{where}{self.message}" + (f" ({', '.join(self.examples)}{more})" if self.examples else "")


class Size(Record):
    """One model's vocabulary."""

    role: Literal["base", "donor", "output"]
    source: str
    tokens: int
    vocab_size: int | None
    """What its config says."""
    shapes: dict[str, tuple[int, ...]]


class Norms(Record):
    """A histogram of one table's row norms. Rows that are zero or not finite are in no bin."""

    tensor: str
    usual: float
    """The median in the base."""
    edges: list[float]
    """The edges of the bins, evenly spaced on a log scale."""
    shared: list[int]
    new: list[int]


class TextScores(Record):
    """Bits per byte, all on the same passages."""

    text: str
    passages: int
    before: Estimate
    after: Estimate
    mean_rows: Estimate
    """The output's, were each new row the base's mean row."""
    rise: Estimate
    """after − before."""
    over_mean_rows: Estimate
    """after − mean_rows."""
    new_token_share: float
    """Of the text's tokens, the share that are new."""
    new_token_probability: float
    """The probability that the output gives them all, on average."""


class MappedToken(Record):
    id: int
    token: str
    text: str
    pieces: list[int]
    """The base's ids whose rows it is the mean of."""


class IdChange(Record):
    file: str
    field: str
    old: int
    new: int | None


class _VocabularyResult(Result):
    base: str
    output: str
    sizes: list[Size]
    shared: int
    new: int
    by_role: dict[str, str]
    """Special tokens that took the row of the base's token with their role."""
    checks: list[Check] = []
    norms: list[Norms] = []
    scores: TextScores | None = None


class TransplantResult(_VocabularyResult):
    command: Literal["transplant"] = "transplant"
    donor: str | None
    dry_run: bool
    method: str
    """The one that was used, so never `auto`."""
    k: int | None
    padding: int
    """Rows that no token has."""
    anchors: int
    """The shared tokens that an estimator can learn from."""
    untrained: list[str]
    """Shared tokens whose rows are zero or untrained in either model. They are copied, but are no anchors."""
    mapped: list[MappedToken]
    ids: list[IdChange]
    tables: list[str]
    """The tensors that were rebuilt."""
    size: int
    spared: list[str]
    residual: float | None = None
    """For `omp`: what the atoms leave of a new token's row in the donor, relative to its norm, on average."""
    fingerprint: str | None = None


class AuditResult(_VocabularyResult):
    command: Literal["audit"] = "audit"
    donor: str
    ok: bool
