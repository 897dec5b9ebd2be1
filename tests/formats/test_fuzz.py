"""Whatever a file holds, a command works or refuses it. It never crashes, and a refusal leaves no output.

Refusing everything would satisfy that, so each fuzzer also requires that some files are accepted and some are not.
"""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import save_file

import regraft
from regraft import RegraftError
from support import FROZEN, tiny

V1 = FROZEN / "v1"
GONE = "<gone>"
ODD = [GONE, None, True, -1, 0, 3, 2**70, 1e308, "", "x", "../x", "/", "\ud800", "(", [], [None], [[1]], {}, {"x": 1}]
changes = given(st.integers(0, 10**6), st.sampled_from(ODD))


def places(content, path=()):
    """Each value's path, but of a long table only the first entries'."""
    yield path
    if isinstance(content, dict | list):
        entries = list(content.items() if isinstance(content, dict) else enumerate(content))
        is_table = isinstance(content, list) or all("." in key for key in content)
        for key, value in entries[:2] if is_table else entries:
            yield from places(value, (*path, key))


def changed(content, place, value):
    *parents, last = (found := list(places(content))[1:])[place % len(found)] if isinstance(place, int) else place
    inside = content
    for key in parents:
        inside = inside[key]
    if value == GONE:
        del inside[last]
    else:
        inside[last] = value
    return json.dumps(content).encode()


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = shutil.copytree(V1, tmp_path_factory.mktemp("samples") / "v1")
    tiny.save(tiny.tokenizer(16), folder / "tuned")
    tiny.edit_tensors(folder / "tuned", lambda own: own.pop("value_head.weight").tolist())
    with contextlib.chdir(folder):
        regraft.merge(["tuned", "base"], "merged", shard_size="2KB")
        regraft.extract("base", "tuned", "lora")
    (folder / "coded").mkdir()
    tensors = {"a.weight": torch.ones(4, 4).to(torch.float8_e4m3fn), "a.weight_scale_inv": torch.ones(2, 2)}
    save_file(tensors, folder / "coded/model.safetensors")
    groups = {"g": {"weights": {"block_structure": [2, 2]}}}
    settings = {"quant_method": "fp8", "weight_block_size": [2, 2], "config_groups": groups}
    (folder / "coded/config.json").write_text(json.dumps({"quantization_config": settings}))
    return folder


def attempt(folder, file, content, *operations):
    """For each operation, whether it accepted the file with this content."""
    original, accepted = (folder / file).read_bytes(), []
    (folder / file).write_bytes(content)
    try:
        with contextlib.chdir(folder):
            for operation in operations:
                shutil.rmtree("out", ignore_errors=True)
                accepted.append(is_accepted(operation))
    finally:
        (folder / file).write_bytes(original)
    return accepted


def is_accepted(operation):
    try:
        result = operation()
    except RegraftError:
        assert not Path("out").exists()
        return False
    if Path("out").exists():
        assert regraft.verify("out").faults == []
    return getattr(result, "ok", True)


def merge(*models, **options):
    return lambda: regraft.merge(list(models), "out", overwrite=True, **options)


def apply(adapter):
    return lambda: regraft.apply("base", adapter, "out", overwrite=True)


USES = {
    "merged/model.safetensors.index.json": [lambda: regraft.inspect("merged"), merge("merged", "base")],
    "merged/regraft.json": [
        lambda: regraft.verify("merged", ["base"]),
        lambda: regraft.report("merged"),
        merge("merged/regraft.json"),
    ],
    "lora/regraft.json": [lambda: regraft.report("lora")],
    "exact/regraft_adapter.json": [apply("exact"), lambda: regraft.adapter_check("base", "exact")],
    "exact/adapter_config.json": [apply("exact"), lambda: regraft.inspect("exact")],
    "tuned/config.json": [lambda: regraft.inspect("tuned"), merge("tuned", "merged")],
    "tuned/tokenizer_config.json": [merge("tuned", "merged")],
    "tuned/tokenizer.json": [merge("tuned", "merged")],
    "coded/config.json": [merge("coded", method="passthrough")],
}


@pytest.mark.parametrize("file", USES)
def test_json_files(samples, file):
    rewritten = json.dumps(tiny.read_json(samples / file)).encode()
    assert all(attempt(samples, file, rewritten, *USES[file]))
    assert not all(attempt(samples, file, rewritten[:-1], *USES[file]))
    outcomes = []

    @changes
    def fuzz(place, value):
        outcomes.extend(attempt(samples, file, changed(json.loads(rewritten), place, value), *USES[file]))

    fuzz()
    assert any(outcomes)


@pytest.mark.parametrize(
    ("file", "place", "value"),
    [
        ("merged/regraft.json", ("options", "files_from"), {"x": 1}),
        ("lora/regraft.json", ("result", "parameters"), GONE),
        ("tuned/config.json", ("tie_word_embeddings",), []),
        ("tuned/tokenizer.json", ("added_tokens", 1), "x"),
    ],
)
def test_what_once_crashed(samples, file, place, value):
    attempt(samples, file, changed(tiny.read_json(samples / file), place, value), *USES[file])


def test_headers(samples):
    file, outcomes = "tuned/model.safetensors", []
    content = (samples / file).read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")

    def attempt_with(header):
        whole = len(header).to_bytes(8, "little") + header + content[end:]
        return attempt(samples, file, whole, lambda: regraft.inspect("tuned"), merge("tuned", "base"))

    @changes
    @example(("lm_head.weight", "shape"), [0, 2**62, 2**62])
    def fuzz(place, value):
        header = json.loads(content[8:end])
        header = {"lm_head.weight": {}} | header if isinstance(place, tuple) else header
        outcomes.extend(attempt_with(changed(header, place, value)))

    assert all(attempt_with(json.dumps(json.loads(content[8:end])).encode()))
    fuzz()
    assert not all(outcomes)


def test_a_damaged_patch_is_never_applied(samples):
    file, outcomes = "exact/regraft_patch.safetensors", []
    whole = (samples / file).read_bytes()

    def exactly():
        apply("exact")()
        tiny.assert_same_bits(samples / "out", V1 / "tuned")

    @given(st.integers(1, 200), st.integers(1, 255))
    def fuzz(back, flip):
        content = bytearray(whole)
        content[-back] ^= flip
        outcomes.extend(attempt(samples, file, content, exactly))

    assert attempt(samples, file, whole, exactly) == [True]
    fuzz()
    assert not all(outcomes)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"(\w|\w|.)*\d{9}[xy]", "takes over 1 s"),
        ("((a{999}){999}){999}", "counted repeats"),
        ("a" * 100_001, "characters at most"),
        ("(" * 3000 + ")" * 3000, "not a regular expression"),
    ],
    ids=["slow", "large", "long", "deep"],
)
def test_patterns_have_limits(base, adapter, out, pattern, message):
    tiny.edit_json(adapter / "adapter_config.json", rank_pattern={pattern: 2})
    with pytest.raises(RegraftError, match=message):
        regraft.apply(base, adapter, out)


def test_huge_files_are_refused_unread(base, tmp_path, out):
    for path in (base / "config.json", tmp_path / "logits.jsonl"):
        with path.open("wb") as file:
            file.truncate(2_000_000_000)
    with pytest.raises(RegraftError, match="a JSON file may be 1 GB at most"):
        regraft.inspect(base)
    with pytest.raises(RegraftError, match=r"Line 1 of .* has over 64,000,000 characters"):
        regraft.calibrate(logits=tmp_path / "logits.jsonl", output=out)
