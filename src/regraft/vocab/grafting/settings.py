"""The options of `transplant`, checked."""

from dataclasses import dataclass

from regraft.errors import RegraftError

DEFAULT_K = {"ridge": 64, "omp": 64, "nearest": 8}
"""The methods that learn from the donor's weights, and their neighbours or atoms."""
METHODS = ("auto", *DEFAULT_K, "subword", "mean")


@dataclass(frozen=True)
class Settings:
    method: str
    k: int | None
    vocab_size: int | None
    force: bool
    dtype: str | None
    shard_size: int
    max_tokens: int
    seed: int
    trust_remote_code: bool

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise RegraftError(f"--method must be one of {', '.join(METHODS)}, not {self.method!r}.")
        for option, number in (("--k", self.k), ("--vocab-size", self.vocab_size)):
            if number is not None and number < 1:
                raise RegraftError(f"{option} must be at least 1, not {number}.")
        if self.k is not None and not self.may_learn:
            raise RegraftError(f"--k sets the neighbours or atoms of {', '.join(DEFAULT_K)}; {self.method} has none.")

    @property
    def may_learn(self) -> bool:
        return self.method == "auto" or self.method in DEFAULT_K
