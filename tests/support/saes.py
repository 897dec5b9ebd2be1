"""Small SAEs in each library's files, and plain twins of what the `sae` commands do with them."""

import json
import random

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from regraft.engine.runner import Runner
from regraft.sae.arguments import open_sae
from regraft.sae.autoencoder import Sae
from support import tiny

WIDTH, FEATURES = 32, 48
SPECIAL = range(4)


def weights(seed=0, features=FEATURES, width=WIDTH):
    """No bias is zero and no row has unit norm, so nothing can be left out unnoticed."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {"W_enc": (width, features), "W_dec": (features, width), "b_enc": (features,), "b_dec": (width,)}
    found = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    threshold = 0.05 + 0.2 * torch.rand(features, generator=generator)
    return found | {"b_enc": 0.1 * found["b_enc"], "b_dec": 0.02 * found["b_dec"], "threshold": threshold}


def without(tensors, *names):
    return {name: tensor for name, tensor in tensors.items() if name not in names}


def as_linear(own):
    return {"encoder.weight": own["W_enc"].T.contiguous(), "encoder.bias": own["b_enc"], "b_dec": own["b_dec"]}


def _folder(folder, config_name, config):
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / config_name).write_text(json.dumps(config))
    return folder


def saelens(folder, own=None, hook="blocks.0.hook_resid_post", metadata=(), **settings):
    own = own or weights()
    width, features = own["W_enc"].shape
    config = {"architecture": "jumprelu", "d_in": width, "d_sae": features} | settings
    config["metadata"] = {"hook_name": hook, "sae_lens_version": "6.0.0", **dict(metadata)}
    tensors = own if config["architecture"] == "jumprelu" else without(own, "threshold")
    save_file(tensors, _folder(folder, "cfg.json", config) / "sae_weights.safetensors")
    return folder


def dictionary_learning(folder, own=None, dict_class="BatchTopKSAE", k=2):
    own = own or weights()
    trainer = {"dict_class": dict_class, "layer": 0, "submodule_name": "resid_post_layer_0", "k": k}
    state = as_linear(own) | {"decoder.weight": own["W_dec"].T, "k": torch.tensor(k), "threshold": torch.tensor(0.4)}
    torch.save(state, _folder(folder, "config.json", dict_class and {"trainer": trainer}) / "ae.pt")
    return folder


def sparsify(folder, own=None, **settings):
    own = own or weights()
    config = {"d_in": WIDTH, "num_latents": FEATURES, "k": 2} | settings
    save_file(as_linear(own) | {"W_dec": own["W_dec"]}, _folder(folder, "cfg.json", config) / "sae.safetensors")
    return folder


def gemma_scope(folder, own=None, save=np.savez):
    save(_folder(folder, "", None) / "params.npz", **{name: one.numpy() for name, one in (own or weights()).items()})
    return folder


def loaded(path):
    with Runner(1) as runner:
        runner.use_torch("cpu")
        return Sae.load(runner, open_sae(path).layout)


def pre(hidden, own=None):
    own = own or weights()
    return (hidden - own["b_dec"]) @ own["W_enc"] + own["b_enc"]


def jumprelu(hidden, own=None):
    own = own or weights()
    return pre(hidden, own) * (pre(hidden, own) > own["threshold"])


def top_k(values, k):
    return values.relu() * (values >= values.sort(descending=True).values[..., k - 1 : k])


def model_in(folder, model=None):
    return tiny.save(tiny.tokenizer(), tiny.save(model or tiny.build(), folder))


def hidden_states(model, ids, module="model.layers.0"):
    """What a module gives for one window after BOS, in a whole forward pass of stock transformers."""
    found = []
    hook = model.get_submodule(module).register_forward_hook(lambda _module, _inputs, output: found.append(output))
    with torch.no_grad():
        model(input_ids=torch.tensor([[1, *ids]]))
    hook.remove()
    return (found[0][0] if isinstance(found[0], tuple) else found[0])[0, 1:]


def ids_of(text):
    return tiny.tokenizer()(text, add_special_tokens=False).input_ids


def plain_scan(model, texts, encode=jumprelu, length=32, module="model.layers.0", skipped=SPECIAL):
    """Each distinct window's activations, and each feature's count of tokens."""
    acts, fired = {}, 0
    for ids in ids_of(texts):
        for window in (tuple(ids[first : first + length]) for first in range(0, len(ids), length)):
            counts = torch.tensor([token not in skipped for token in window])
            acts[window] = encode(hidden_states(model, window, module)) * counts[:, None]
            fired += (acts[window] != 0).sum(0)
    return acts, fired


def assert_scan_matches(folder, acts, fired):
    tables = load_file(folder / "max_acts.safetensors")
    assert tables["fire_counts"].tolist() == fired.tolist()
    top = tables["lengths"].shape[1]
    for feature, (tokens, values, lengths) in enumerate(
        zip(tables["max_tokens"], tables["max_acts"], tables["lengths"], strict=True)
    ):
        peaks = sorted((peak for own in acts.values() if (peak := float(own[:, feature].max())) > 0), reverse=True)
        torch.testing.assert_close(values.amax(1), torch.tensor([*peaks, *[0.0] * top][:top]), atol=1e-4, rtol=1e-4)
        windows = [tuple(ids[:length].tolist()) for ids, length in zip(tokens, lengths, strict=True) if length]
        assert len(set(windows)) == len(peaks[:top])
        for window, found in zip(windows, values, strict=False):
            torch.testing.assert_close(found[: len(window)], acts[window][:, feature], atol=1e-4, rtol=1e-4)


def max_acts(path, features=FEATURES, top=5, length=6, seed=0, **changes):
    """As maemm collects them. The windows are in no order, and some features never fire."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(64, (features, top, length), generator=generator)
    acts = (4 * torch.randn(features, top, length, generator=generator) - 4).relu()
    acts[::7] = 0
    tokens[1::5, :2] = 2
    tokens[2::5] = tokens[2::5, :1]
    torch.save({"max_tokens": tokens, "max_acts": acts, "meta": {"layer": 0}} | changes, path)
    return path


def plain_bank(directions, tables, n_features=0, targets=3, min_act=0.0, eval_frac=0.5, seed=0):
    """maemm's recipe, a feature at a time: the vectors, the records, the split and the statistics."""
    tokenizer, peaks = tiny.tokenizer(), tables["max_acts"].amax(2)
    alive = [feature for feature in range(len(peaks)) if peaks[feature].max() > min_act]
    chooser = random.Random(seed)
    if n_features and n_features < len(alive):
        alive = chooser.sample(alive, n_features)
    chooser.shuffle(alive)
    held_out, train = sorted(alive[: int(len(alive) * eval_frac)]), sorted(alive[int(len(alive) * eval_frac) :])
    vectors, records, short = [], [], 0
    for feature in train:
        for slot in sorted(range(peaks.shape[1]), key=lambda slot: -peaks[feature, slot])[:targets]:
            if (peak := peaks[feature, slot].item()) <= 0:
                break
            text = tokenizer.decode(tables["max_tokens"][feature, slot], skip_special_tokens=True).strip()
            if len(text) < 3:
                short += 1
                continue
            records.append({"vec_idx": len(records), "target_text": text, "feature": feature, "act": round(peak, 3)})
            vectors.append(directions[feature] / directions[feature].norm())
    split = {"seed": seed, "eval_frac": eval_frac, "min_act": min_act, "train": train, "eval": held_out}
    stats = {"n_examples": len(records), "n_train_features": len(train), "n_eval_features": len(held_out)}
    return (
        torch.stack(vectors),
        records,
        split,
        stats | {"targets_per_feature": targets, "skipped_short": short, "seed": seed},
    )


def manual_inputs(folder):
    """The files that docs/sae.md names, beside a model."""
    saelens(folder / "sae", weights() | {"b_enc": torch.ones(FEATURES)})  # No feature is dead, so the split is known.
    tiny.write_rows(folder / "corpus.jsonl", tiny.sentences(20))
    held_out = list(range(FEATURES))
    random.Random(0).shuffle(held_out)
    tiny.write_rows(folder / "generated.jsonl", [{"feature": own, "text": "w4 w5"} for own in held_out[:3]])
