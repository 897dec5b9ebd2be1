"""How much of SmolLM2-135M-Instruct each kind of adapter keeps, judged by stock transformers and PEFT.

The measure is the KL divergence from the fine-tune, on its own greedy answers to prompts that regraft has not seen.
"""

import argparse
from pathlib import Path

import torch
from harness import REGRAFT, print_machine, run_once
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

BASE, TUNED = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "How do bees make honey?",
    "Write a thank-you note to a teacher.",
    "What is the capital of Australia, and why was it chosen?",
    "I spilled coffee on my laptop. What now?",
    "Explain recursion with an example.",
    "Recommend a book for someone who likes the sea.",
    "If I save 12 euros a week, how much will I have after a year?",
    "Why did the Titanic sink?",
    "What are some good stretches for a stiff neck?",
    "Invent a board game about gardening.",
    "How does a court jury reach a verdict?",
    "Is a tomato a fruit?",
    "Help me apologise to my sister.",
    "Write a shell command that counts the lines in every text file.",
    "What is special about the Amazon rainforest?",
    "Describe a city in the year 2300.",
    "How do noise-cancelling headphones work?",
    "Should I get a dog or a rabbit?",
    "Outline an essay on social media and teenagers.",
    "What did Marie Curie discover?",
    "How do I make pancakes?",
    "What does an electrician do all day?",
    "Give me a headline for a story about a flooded library.",
    "Why do we have leap years?",
]


def load(name: str) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


@torch.no_grad()
def answers(
    model: torch.nn.Module | None = None, prompts: list[str] = PROMPTS
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each conversation's ids, and the fine-tune's log-probabilities for the tokens of its answer."""
    model, tokenizer, scored = model or load(TUNED), AutoTokenizer.from_pretrained(TUNED, padding_side="left"), []
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    written = model.generate(**batch, do_sample=False, max_new_tokens=64)[:, batch.input_ids.shape[1] :]
    for prompt, mask, answer in zip(batch.input_ids, batch.attention_mask, written, strict=True):
        answer = answer[: [*answer.tolist(), tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1]
        ids = torch.cat([prompt[mask.bool()], answer[:-1]]).unsqueeze(0)
        scored.append((ids, model(ids, logits_to_keep=len(answer)).logits[0].float().log_softmax(-1)))
    return scored


@torch.no_grad()
def divergence(model: torch.nn.Module, reference: list[tuple[torch.Tensor, torch.Tensor]]) -> float:
    total = 0.0
    for ids, wanted in reference:
        given = model(ids, logits_to_keep=len(wanted)).logits[0].float().log_softmax(-1)
        total += float((wanted.exp() * (wanted - given)).sum())
    return total / sum(len(wanted) for _, wanted in reference)


def main(folder: Path, device: str) -> None:
    reference, plain = answers(), None
    print(f"\nThe base alone: KL {divergence(load(BASE), reference):.3f}\n")
    print("| Options | File | KL | Against the first | Cost |\n|---|---|---|---|---|")
    file = folder / "adapter_model.safetensors"
    size = 0
    for options in (
        "--rank 16",
        "--rank 16 --text self",
        "--budget {size} --text self",
        "--budget {size}",
    ):
        arguments = options.format(size=size).split()
        command = [REGRAFT, "extract", BASE, TUNED, "-o", folder, "--overwrite", "--device", device, *arguments]
        seconds, peak = run_once(command)
        kl = divergence(PeftModel.from_pretrained(load(BASE), folder, strict_adapter_check="error"), reference)
        size, plain = size or file.stat().st_size, plain or kl
        figures = (
            f"{file.stat().st_size / 1e6:.1f} MB | {kl:.3f} | {kl / plain:.2f} | {seconds:.0f} s, {peak / 1e6:,.0f} MB"
        )
        print(f"| `{' '.join(arguments)}` | {figures} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the adapters")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    print_machine()
    main(arguments.folder.resolve() / "text-aware", arguments.device)
