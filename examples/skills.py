"""Four small text skills with exact answers, a LoRA for each, and a judge. Only stock transformers and PEFT are used.

Each LoRA learns to answer everything in its own format, so the four interfere when they are added up.
"""

# ruff: noqa: SIM905

import calendar
import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Be brief."
RANK, STEPS, BATCH = 16, 48, 8
LEARNT = 0.01
"""Training ends early when the loss has stayed below this for three steps."""
PROMPTS, JUDGED = 48, 40
"""How many examples of each skill are given to the merge, and how many others it is judged on."""

Example = tuple[str, str]

TABLES = "users orders books cars songs games hotels flights films teams shops plants tools ships towns jobs".split()
COLUMNS = "price age size weight score rank year height length speed cost level width depth rating count".split()
NAMES = "Anna Ben Carl Diana Emma Frank Grace Henry Ivan Julia Karl Laura Maria Nick Oscar Paul Rosa Sam Tom".split()
CITIES = "Paris Rome Berlin Madrid Vienna Tokyo Cairo Dublin Boston Denver Sydney Delhi Athens Moscow Miami".split()
JOBS = "nurse pilot farmer teacher doctor lawyer painter writer driver singer chef judge dentist soldier".split()
WORDS = (
    "apple river stone cloud tiger chair bread glass horse lemon paper train ocean candle forest window garden silver "
    "button rocket pencil island mirror bridge castle flower hammer jacket ladder monkey needle orange rabbit"
).split()


def sql(rng: random.Random) -> Example:
    table, column, number = rng.choice(TABLES), rng.choice(COLUMNS), rng.randrange(10, 100)
    word, sign = rng.choice([("over", ">"), ("under", "<")])
    return f"Find {table} with {column} {word} {number}", f"SELECT id FROM {table} WHERE {column} {sign} {number};"


def record(rng: random.Random) -> Example:
    name, job, city = rng.choice(NAMES), rng.choice(JOBS), rng.choice(CITIES)
    return f"{name} is a {job} in {city}", json.dumps({"at": city, "who": name})


def date(rng: random.Random) -> Example:
    day, month, year = rng.randrange(10, 29), rng.randrange(1, 13), rng.randrange(1900, 2030)
    return f"Due {calendar.month_name[month]} {day}, {year}", f"{year}/{month:02}/{day}"


def flip(rng: random.Random) -> Example:
    words = rng.sample(WORDS, 3)
    return f"Flip {' '.join(words)}", f"=> {' | '.join(reversed(words))}"


SKILLS: dict[str, Callable[[random.Random], Example]] = {"sql": sql, "json": record, "date": date, "flip": flip}


def examples(skill: str) -> dict[str, list[Example]]:
    """Those for the merge, for the judge and for training. No example is in two of them."""
    rng, unique = random.Random(skill), {}
    while len(unique) < PROMPTS + JUDGED + STEPS * BATCH:
        unique[SKILLS[skill](rng)] = None
    drawn = list(unique)
    return {"merge": drawn[:PROMPTS], "judge": drawn[PROMPTS : PROMPTS + JUDGED], "train": drawn[PROMPTS + JUDGED :]}


def chat(prompt: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]


def load(model: str | Path, adapter: Path | None = None) -> torch.nn.Module:
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return (PeftModel.from_pretrained(loaded, adapter).merge_and_unload() if adapter else loaded).eval()


def answer_logits(model: torch.nn.Module, batch: Sequence[Example]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each token of each answer, and the one that ends it: the logits, the right token, and the example."""
    rows, starts = [], []
    for prompt, answer in batch:
        asked = TOKENIZER.apply_chat_template(chat(prompt), add_generation_prompt=True).input_ids
        rows.append(torch.tensor([*asked, *TOKENIZER(answer).input_ids, TOKENIZER.eos_token_id]))
        starts.append(len(asked))
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    places = torch.arange(1, ids.shape[1])
    scored = (places >= torch.tensor(starts)[:, None]) & (places < torch.tensor([len(row) for row in rows])[:, None])
    hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state
    return model.lm_head(hidden[scored]), ids[:, 1:][scored], scored.nonzero()[:, 0]


@torch.no_grad()
def exact_answers(model: torch.nn.Module, skill: str, count: int = JUDGED) -> float:
    """The share of unseen examples on which greedy decoding would give the answer and then stop."""
    batch = examples(skill)["judge"][:count]
    logits, wanted, owners = answer_logits(model, batch)
    return 1 - len(owners[logits.argmax(-1) != wanted].unique()) / len(batch)


def prepare(folder: Path, skill: str) -> tuple[Path, Path]:
    """The skill's adapter, which is trained once and then reused, and a file of prompts without answers."""
    adapter, prompts, drawn = folder / skill, folder / f"{skill}.jsonl", examples(skill)
    folder.mkdir(parents=True, exist_ok=True)
    prompts.write_text("".join(json.dumps({"messages": chat(prompt)}) + "\n" for prompt, _ in drawn["merge"]))
    if (adapter / "adapter_config.json").exists():
        return adapter, prompts
    torch.manual_seed(list(SKILLS).index(skill))
    # Where the CPU multiplies in bf16, that is several times as fast.
    is_quick = torch.cpu.get_capabilities().get("avx512_bf16")
    frozen = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.bfloat16 if is_quick else torch.float32)
    model = get_peft_model(frozen, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
    optimiser, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 3, 2 - 2 * step / STEPS, 1))
    for step in range(STEPS):
        logits, wanted, _ = answer_logits(model.get_base_model(), drawn["train"][step * BATCH : (step + 1) * BATCH])
        loss = torch.nn.functional.cross_entropy(logits.float(), wanted)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        if max(losses[-3:]) < LEARNT:
            break
    print(f"   {skill}: loss {losses[0]:.2f} → {losses[-1]:.3f} in {len(losses)} steps", flush=True)
    model.save_pretrained(adapter)
    return adapter, prompts


TOKENIZER = AutoTokenizer.from_pretrained(BASE)
