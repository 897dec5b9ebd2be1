"""What inspect, diff, compare and verify return."""

from typing import Any, Literal

from regraft.results import Estimate, Private, Record, Relation, Result

END = "⟨end⟩"
"""The last piece of an answer that was not cut off. It stands for whichever token the model stops with."""


class TensorInfo(Record):
    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    file: str | None
    """None for a tensor that an adapter changes as it is read."""


class ShardInfo(Record):
    name: str
    size: int
    tensors: int


class AdapterInfo(Record):
    base: str | None
    task_type: str | None
    modules: int
    ranks: list[int]
    targets: list[str]
    whole_tensors: list[str]
    settings: dict[str, Any]
    """adapter_config.json, less what is switched off; or what a diffusion adapter's names and header say."""
    format: str = "peft"


class InspectResult(Result):
    command: Literal["inspect"] = "inspect"
    source: str
    kind: Literal["model", "adapter"]
    architecture: str | None
    quantization: str | None
    parameters: int
    size: int
    """Bytes of tensor data."""
    dtypes: dict[str, int]
    """The number of parameters in each."""
    tied_embedding: str | None
    """The embedding that also serves as the output head, as far as the config and the shapes show."""
    shards: list[ShardInfo]
    files: list[str]
    adapter: AdapterInfo | None
    tensors: list[TensorInfo]


class FieldChange(Record):
    field: str
    base: Any
    tuned: Any


class SideChanges(Record):
    config: list[FieldChange]
    generation_config: list[FieldChange]
    tokenizer: list[str]
    chat_template: bool
    processors: list[str]
    settings: list[FieldChange] = []
    """Pooling, prompts, lengths and components' configs. Each field follows its file's name."""

    @property
    def changed(self) -> list[str]:
        """The parts that differ, in words."""
        return [name.replace("_", " ") for name, differs in self if differs]


Status = Literal["equal", "cast", "changed", "added", "removed", "reshaped", "ignored"]


class TensorChange(Record):
    name: str
    status: Status
    """`cast` is a difference of rounding only; `ignored` is on one side only, and skipped by loading anyway."""
    base_shape: tuple[int, ...] | None
    tuned_shape: tuple[int, ...] | None
    norm: float | None = None
    """The Frobenius norm of the change."""
    relative: float | None = None
    """That norm over the base's."""
    rank: int | None = None
    """The rank of the LoRA that explains the change, if one does."""
    rank_above_noise: int | None = None
    """The number of singular values above `noise_edge`; None if it is over 256, or this is no matrix."""
    noise_edge: float | None = None
    singular_values: list[float] = []
    """The leading ones; for a stack of experts, of the one that changed most."""


class DiffResult(Result):
    command: Literal["diff"] = "diff"
    base: str
    tuned: str
    verdict: str
    relation: Relation = Relation.CHANGED
    """Of the tensors that the models' class loads. Unlike the verdict's words, it is for programs."""
    counts: dict[Status, int]
    sides: SideChanges
    tensors: list[TensorChange]


class WorstPassage(Record):
    text: str
    kl: float | None
    extra_bits_per_byte: float | None
    cosine: float | None = None


class LayerDivergence(Record):
    name: str
    error: float
    """‖B's − A's‖ / ‖A's‖ for the hidden state that this block gives a token, on average."""


class ComparisonRow(Record):
    """One model against A, on one text or folder."""

    model: str
    text: str
    ok: bool = True
    kind: str
    passages: int
    predictions: int | None
    kl: Estimate | None
    """KL(A ‖ B) in nats for each prediction. Like `top1_agreement`, it is None where the tokenizers differ."""
    top1_agreement: Estimate | None
    bits_per_byte_a: Estimate | None
    """None for models that do not predict text."""
    bits_per_byte_b: Estimate | None
    bits_per_byte_difference: Estimate | None
    """B − A, on the same passages."""
    worst: Private[list[WorstPassage]]
    unit: str = "passage"
    """What `passages` counts: also a file, or a question."""
    answers: int = 0
    """The number of passages that answer a prompt."""
    exact_answers_a: Estimate | None = None
    """The share of those that greedy decoding reproduces token for token, and then stops."""
    exact_answers_b: Estimate | None = None
    cosine: Estimate | None = None
    """Between the two embeddings of a passage."""
    neighbour_agreement: Estimate | None = None
    """The share of a passage's nearest others by A's embeddings that are also among its nearest by B's."""
    layers: list[LayerDivergence] = []

    @property
    def distance(self) -> float | None:
        """The KL divergence, or for embeddings 1 − cosine."""
        return self.kl.value if self.kl else 1 - self.cosine.value if self.cosine else None


class Answer(Record):
    """The start of what one model says under greedy decoding."""

    model: str
    pieces: list[str]
    """Its tokens as text. Tokens that make up one character are joined."""
    parts_at: int | None
    """The index of the first piece that is not A's. In A's own answer, of the first that some other lacks."""

    @property
    def is_finished(self) -> bool:
        return self.pieces[-1:] == [END]


class AnsweredPrompt(Record):
    text: str
    """The text that it comes from, as a row names it."""
    prompt: str
    """Its last turn."""
    answers: list[Answer]
    """There is one for each model, with A's first."""


class CompareResult(Result):
    command: Literal["compare"] = "compare"
    a: str
    rows: list[ComparisonRow]
    max_kl: float | None
    min_cosine: float | None
    ok: bool
    """Whether every row passes."""
    prompts: Private[list[AnsweredPrompt]] = []
    """A few for each text, from among those on which the models differ most."""


class BankShape(Record):
    rows: int
    width: int
    directions: int
    """Runs of equal rows, which is how the trainers count them."""


class VerifyResult(Result):
    command: Literal["verify"] = "verify"
    folder: str
    ok: bool
    faults: list[str]
    made_by: str | None = None
    """The command that wrote the folder; None for a vec bank that has no receipt."""
    bank: BankShape | None = None
    """For a vec bank whose rows could be read."""
    files: int = 0
    size: int = 0
    inputs: dict[str, str] = {}
    """The role that each given input had, where it matches the receipt."""
    recorded_inputs: list[tuple[str, str]] = []
    """Every input's role and source."""
