"""The arguments that several commands share."""

from typing import Annotated

from typer import Argument, Option

MODEL_FORMS = "A folder, a weights file, org/name[@revision] on the Hub, or BASE+ADAPTER."

Base = Annotated[str, Argument(metavar="BASE", help=f"The base model. {MODEL_FORMS}")]
Tuned = Annotated[str, Argument(metavar="TUNED", help="The fine-tune, in any of the same forms.")]
Adapter = Annotated[str, Argument(metavar="ADAPTER", help="A PEFT LoRA: a folder, or org/name on the Hub.")]
FactorDType = Annotated[str | None, Option(metavar="fp32|fp16|bf16", help="That of the factors; fp32 by default.")]
Output = Annotated[str, Option("--output", "-o", metavar="DIR", help="The folder to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier output, whole.")]
DryRun = Annotated[bool, Option("--dry-run", help="Check the inputs and say what would be done.")]
ShardSize = Annotated[str, Option(metavar="SIZE", help="The most tensor data in one file.")]
AnyBase = Annotated[bool, Option("--any-base", help="Apply a bound adapter to a base other than its own.")]
MaxTokens = Annotated[int, Option(metavar="N", help="About how much of the text to use.")]
Portable = Annotated[
    bool, Option("--portable", help="Write only what every runtime reads the same way: linear layers, at one rank.")
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Html = Annotated[str | None, Option(metavar="FILE", help="Also write the result as a page, with pictures.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda|mps", help="Where to compute.")]
Workers = Annotated[
    int | None,
    Option(metavar="N", help="Threads; by default one for each core, up to 8."),
]
Memory = Annotated[
    str | None, Option(metavar="SIZE", help="The most memory to use; by default the machine's or the container's.")
]
Ray = Annotated[str | None, Option(metavar="ADDRESS|local", help="Run the jobs on this Ray cluster, or start one.")]
Resume = Annotated[bool, Option("--resume", help="Continue an interrupted run from its finished jobs.")]
Seed = Annotated[int, Option(metavar="N", help="Seeds all randomness.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run code that comes with a model.")]
