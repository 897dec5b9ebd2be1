"""Text in each form and shape that people have gives the same passages, whole, and is sampled fairly."""

import codecs
import csv
import json
import tracemalloc

import pyarrow as pa
import pytest
from pyarrow import ipc, parquet

from regraft import RegraftError
from regraft.data.corpus import shards_of
from regraft.data.text import pooled, read_text, read_texts
from support import tiny

USER, ASSISTANT = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Grüße"}
CALL = {"name": "add", "arguments": {"a": 1}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
ROWS = [{"messages": [USER, ASSISTANT | {"content": f"Grüße, {at}\n  and more"}]} for at in range(3)]
ROWS.append({"messages": [USER, CALLING]})


def messages(text):
    return [[turn.message for turn in passage.turns] for passage in read_text(text).documents()]


def as_csv(path, rows, **options):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(rows[0]), **options)
        writer.writeheader()
        writer.writerows(
            {key: cell if isinstance(cell, str) else json.dumps(cell) for key, cell in row.items()} for row in rows
        )
    return path


def as_saved_dataset(folder, rows):
    """As `DatasetDict.save_to_disk` lays it out."""
    for split, part in (("test", rows[:1]), ("train", rows)):
        (folder / split).mkdir(parents=True)
        table = pa.Table.from_pylist(part)
        with ipc.new_stream(str(folder / split / "data-00000-of-00001.arrow"), table.schema) as stream:
            stream.write_table(table)
        (folder / split / "state.json").write_text('{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}')
        (folder / split / "dataset_info.json").write_text('{"description": ""}')
    (folder / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    return folder


def every_form(folder, rows):
    (folder / "array.json").write_text(json.dumps(rows, indent=1))
    (folder / "unnamed").write_bytes(codecs.BOM_UTF8 + "".join(f"\r\n{json.dumps(row)} \r\n" for row in rows).encode())
    parquet.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    (folder / "parts").mkdir()
    tiny.write_rows(folder / "parts/a.jsonl", rows[:2])
    tiny.write_rows(folder / "parts/b.jsonl", rows[2:])
    tables = (
        as_csv(folder / "rows.csv", rows),
        as_csv(folder / "semicolons.CSV", rows, delimiter=";", quoting=csv.QUOTE_ALL),
    )
    named = (folder / name for name in ("array.json", "unnamed", "rows.parquet", "parts"))
    return [*named, *tables, as_saved_dataset(folder / "saved", rows), rows, iter(rows), {"train": rows}]


def test_every_form_gives_the_same_conversations(tmp_path):
    for text in every_form(tmp_path, ROWS):
        assert messages(text) == [row["messages"] for row in ROWS], text


def test_every_form_can_be_scanned_in_shards(tmp_path):
    for text in map(read_text, every_form(tmp_path, ROWS)):
        scanned = [passage for shard in shards_of(text, tmp_path) for _, passage in shard.documents()]
        assert [passage.turns for passage in scanned] == [passage.turns for passage in text.documents()]


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Grüße"}]}, [USER, ASSISTANT]),
        ({"Messages": [{"Role": "User", "Content": [{"type": "text", "text": "Hi"}]}, ASSISTANT]}, [USER, ASSISTANT]),
        ({"instruction": "Hi", "input": "", "output": "Grüße", "text": "### Hi"}, [USER, ASSISTANT]),
        ({"instruction": "H", "input": "i", "output": "Grüße"}, [USER | {"content": "H\n\ni"}, ASSISTANT]),
        *(
            ({"prompt": "Hi", key: "Grüße"}, [USER, ASSISTANT])
            for key in ("output", "response", "completion", "answer")
        ),
        ({"question": "Hi", "answer": 4}, [USER, ASSISTANT | {"content": "4"}]),
        ({"prompt": "Hi", "chosen": "Grüße", "rejected": "No"}, [USER, ASSISTANT]),
        ({"prompt": "Hi", "chosen": [USER, ASSISTANT], "rejected": [USER]}, [USER, ASSISTANT]),
        ({"prompt": [USER], "chosen": [ASSISTANT], "rejected": [USER]}, [USER, ASSISTANT]),
        ({"system": "Be", "prompt": "Hi"}, [{"role": "system", "content": "Be"}, USER]),
        ({"instruction": "Hi", "history": [["Hi", "Grüße"]]}, [USER, ASSISTANT, USER]),
        ({"id": "a7", "stars": 4, "review": "Grüße"}, [ASSISTANT]),
        ({"text": "Gr\ud83d"}, [ASSISTANT | {"content": "Gr\ufffd"}]),
        ({"messages": [USER, CALLING | {"content": None}]}, [USER, CALLING]),
        ({"conversations": [{"from": "function_call", "value": json.dumps(CALL)}]}, [CALLING]),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"function": CALL | {"arguments": '{"a": 1}'}}]}]},
            [CALLING],
        ),
    ],
)
def test_every_shape(row, wanted, tmp_path):
    assert messages(tiny.write_rows(tmp_path / "rows.jsonl", [row])) == [wanted]


def test_a_lone_column_needs_no_name_and_the_others_are_named(tmp_path):
    text = read_text(as_csv(tmp_path / "a.csv", [{"Review": "Good, mostly", "stars": "4"}] * 2))
    assert [passage.scored for passage in text.documents()] == ["Good, mostly"] * 2
    assert "not its `stars`" in next(text.notes)
    assert messages(as_csv(tmp_path / "b.csv", [{"line": "Grüße"}])) == [[ASSISTANT]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n\n", "holds no text"),
        ("a.txt", bytes(range(256)), "is binary"),
        ("a.txt", "w4 w5".encode("utf-16-le"), "not saved as UTF-8"),
        ("a.xlsx", b"PK", "is a workbook"),
        ("a.jsonl", b'{"text": null}\n\n{"text": ', "Line 3 .* is not JSON"),
        ("a.json", b'[{"text": "a"}, {"text": ', "Item 2 .* is not JSON"),
        ("a.jsonl", b'{"title": "a", "abstract": "b"}', "Line 1 .* only one column of text; it has title, abstract"),
        ("a.jsonl", b'{"messages": [{"role": "user"}, {"content": "a"}]}', "without a `role`"),
    ],
)
def test_unusable_text(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(RegraftError, match=message):
        read_text(tmp_path / name)


def test_source_files_are_not_altered(tmp_path):
    source = "def f():\n    pass  \n\n\n    pass\n" * 120
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a.py").write_bytes(source.replace("\n", "\r\n").encode())
    (tmp_path / "src/a.png").write_bytes(bytes(range(256)))
    (tmp_path / "src/.env").write_text("SECRET=1")
    text = read_text(tmp_path / "src")
    assert "".join(passage.scored for passage in text._passages(200, 0, by_line=False)) == source
    passages, is_whole = text.sample(8000, seed=0)
    assert (sum(passage.scored.count("pass") for passage in passages), is_whole) == (240, True)
    assert "a.png" in next(text.notes)


@pytest.mark.parametrize("name", ["prose.txt", "rows.jsonl", "rows.json"])
def test_a_large_file_is_sampled_from_end_to_end_in_little_memory(name, tmp_path):
    lines = [f"{'early' if at < 4000 else 'late!'} {at:>300}" for at in range(10_000)]
    rows = [{"text": line} for line in lines]
    content = {
        "prose.txt": "\n".join(lines),
        "rows.jsonl": "\n".join(map(json.dumps, rows)),
        "rows.json": json.dumps(rows),
    }
    (tmp_path / name).write_text(content[name])
    tracemalloc.start()
    passages, is_whole = read_text(tmp_path / name).sample(8000, seed=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    drawn = "".join(passage.scored for passage in passages)
    assert drawn.count("late!") / (drawn.count("late!") + drawn.count("early")) == pytest.approx(0.6, abs=0.12)
    assert not is_whole
    assert peak < (tmp_path / name).stat().st_size / 3


def test_a_huge_conversation_is_cut_without_losing_its_answers():
    answer = " ".join(f"word{at}" for at in range(9000))
    turns = [USER | {"content": "long " * 9000}, ASSISTANT | {"content": answer}, *[USER, ASSISTANT] * 4000]
    passages = list(read_text([{"messages": turns}])._passages(1200, 0, by_line=False))
    assert max(passage.characters for passage in passages) < 15_000
    assert (
        "".join(turn.content for one in passages for turn in one.turns if turn.role == "assistant")
        == answer + "Grüße" * 4000
    )
    assert not passages[0].has_answer


def test_several_texts(tmp_path):
    file = tiny.write_rows(tmp_path / "a.jsonl", ["one"])
    assert [len(read_texts(given)) for given in (None, file, [file, "self", ROWS], ROWS)] == [0, 1, 3, 1]
    assert len(list(pooled(read_texts([file, ROWS])).documents())) == 5
    with pytest.raises(RegraftError, match="cannot be pooled"):
        pooled(read_texts([file, "self"]))
