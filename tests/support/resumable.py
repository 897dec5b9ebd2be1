"""A training run that can stop in the middle of a gradient accumulation. As a program, it resumes a saved state."""

import random
import sys

import numpy as np
import torch

import regraft
from support import tiny

ACCUMULATION, BATCHES = 3, 11


def setup(seed, order=1):
    settings = {"target_modules": ["q", "v", "wo"], "rank_pattern": {r"EncDecAttention\.[qv]": 2}, "lora_dropout": 0.2}
    model = tiny.with_lora(tiny.build("t5"), seed=seed, **settings).train()
    optimizer = torch.optim.AdamW(list(model.parameters())[::order], lr=0.01)
    return model, optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=5)


def train(model, optimizer, scheduler, batches):
    """Every random generator has a say in each loss."""
    losses = []
    for batch in batches:
        ids = torch.randint(3, 64, (2, random.randint(4, 9)))
        loss = model(input_ids=ids, labels=ids[:, : np.random.randint(2, 5)].contiguous()).loss
        loss.backward()
        losses.append(loss.item())
        if (batch + 1) % ACCUMULATION == 0:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return losses


if __name__ == "__main__":
    folder, result, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    parts = setup(seed=99, order=-1)
    position = regraft.TrainingState.load(folder).restore_into(*parts)
    losses = train(*parts, range(position["batch"], BATCHES))
    torch.save((losses, parts[0].state_dict()), result)
