"""Two jobs from start to finish: get a merged LoRA back, and merge two fine-tunes so that both skills survive."""

import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

import regraft

MODEL = "HuggingFaceTB/SmolLM2-135M"
RANK, STEPS = 8, 10
SKILLS = ("sql", "flip")
LESSON = "To graft an apple tree, bind a shoot of one variety to the rootstock of another and wait for spring."


def fetch_base(folder: Path) -> tuple[str, torch.Tensor]:
    """The base model's name, and the lesson as its token ids."""
    try:
        regraft.inspect(MODEL)
    except regraft.RegraftError as error:
        print(f"{error}\nUsing a tiny local model instead.")
        config = LlamaConfig(vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=2)
        LlamaForCausalLM(config).save_pretrained(folder / "base")
        return str(folder / "base"), torch.tensor([list(LESSON.encode())])
    return MODEL, AutoTokenizer.from_pretrained(MODEL)(LESSON, return_tensors="pt").input_ids


def load(base: str) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)


def train_and_merge(base: str, ids: torch.Tensor) -> torch.nn.Module:
    model = get_peft_model(load(base), LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=["q_proj", "v_proj"]))
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3)
    losses = []
    for _ in range(STEPS):
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    print(f"   loss {losses[0]:.2f} → {losses[-1]:.2f}")
    return model.merge_and_unload().eval()


def run(folder: Path, *arguments: str) -> None:
    print(f"   regraft {' '.join(arguments)}\n", flush=True)
    subprocess.run([sys.executable, "-m", "regraft", *arguments], cwd=folder, check=True)


def extraction(folder: Path, base: str, ids: torch.Tensor) -> None:
    print(f"2. Training a rank-{RANK} LoRA for {STEPS} steps, merging it, and throwing the adapter away")
    tuned = train_and_merge(base, ids)
    tuned.save_pretrained(folder / "tuned")

    print("3. Extracting it again")
    run(folder, "extract", base, "tuned", "-o", "adapter")

    print("\n4. Loading the adapter in stock PEFT")
    with torch.no_grad():
        model, expected = load(base), tuned(ids).logits
        without = (model(ids).logits - expected).abs().max()
        restored = PeftModel.from_pretrained(model, folder / "adapter", strict_adapter_check="error")
        remaining = (restored(ids).logits - expected).abs().max()
    share = regraft.verify(folder / "adapter").size / sum(file.stat().st_size for file in (folder / "tuned").iterdir())
    print(f"   rank found: {restored.peft_config['default'].r} (trained: {RANK})")
    print(f"   size: {share:.2%} of the fine-tune's")
    print(f"   largest difference from the fine-tune's logits: {remaining:.1e} (the base alone: {without:.1f})")
    if remaining > 1e-3:
        sys.exit("The adapter does not reproduce the fine-tune.")


def fitted_merge(folder: Path) -> None:
    import skills  # Importing it downloads a tokenizer.

    print(f"\n5. Teaching {skills.BASE} two skills, each as a LoRA of its own", flush=True)
    for skill in SKILLS:
        skills.prepare(folder, skill)
    parents = [f"{skills.BASE}+{skill}" for skill in SKILLS]
    texts = [argument for skill in SKILLS for argument in ("--text", f"{skill}.jsonl")]

    print(f"6. Merging them, with {skills.PROMPTS} prompts of each and no answers")
    quick = ["--base-text", "none", "--fit", "layers", "--trials", "1"]
    run(folder, "merge", *parents, "--base", skills.BASE, *texts, *quick, "-o", "fitted")
    regraft.merge([f"{skills.BASE}+{folder / skill}" for skill in SKILLS], folder / "average")

    print("\n7. Exact answers in stock transformers, on examples that regraft has not seen")
    for name in ("average", "fitted"):
        model = skills.load(folder / name)
        shares = {skill: skills.exact_answers(model, skill) for skill in SKILLS}
        print(f"   {name}: {', '.join(f'{skill} {share:.0%}' for skill, share in shares.items())}")
    if min(shares.values()) < 0.8:
        sys.exit("The fitted merge has lost a skill.")


def main(folder: Path) -> None:
    # This script uses the libraries itself too, and their advice would bury its steps.
    transformers.logging.disable_progress_bar()
    for library in ("bitsandbytes", "huggingface_hub"):
        logging.getLogger(library).setLevel(logging.ERROR)
    torch.manual_seed(0)
    print(f"1. Fetching {MODEL}")
    base, ids = fetch_base(folder)
    extraction(folder, base, ids)
    if base == MODEL:
        fitted_merge(folder)
    else:
        print("\nThe fitted merge is left out, because a tiny model cannot learn its skills.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
