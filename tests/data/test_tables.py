"""Tables as people save them give the clean file's result, or a message with the line."""

import io
import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import regraft
from regraft import RegraftError

LOGITS, LABELS = [[0.5, 0.0]] * 4, [0, 0, 0, 1]
ROWS = [{"logits": logits, "label": label} for logits, label in zip(LOGITS, LABELS, strict=True)]
GOOD = '{"logits": [0.5, 0], "label": 0}\n'


def lines(header, row, end="\n", labels=LABELS):
    return end.join([header, *(row % label for label in labels)]) + end


def npz(**arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


def calibrate(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return regraft.calibrate(logits=folder / name, output=folder / "out")


SAME = {
    "windows.jsonl": lines("\ufeff", '{"Logits": ["0.5", 0], "LABEL": "%s"}\r\n', "\r\n"),
    "array.json": json.dumps(ROWS, indent=2),
    "soft.jsonl": '{"logits": [0.5, 0], "label": [0.75, 0.25]}\n' * 4,
    "single.jsonl": lines("", '{"logits": -0.5, "label": %s}', labels=["false", "0", '"no"', "true"]),
    "lists.csv": lines("logits,label", '"[0.5, 0.0]",%s'),
    "numpy.csv": lines(",logits,label", "7,[0.5 0. ],%s.0"),
    "wide.csv": lines("label, logit_1, logit_0, logit_2", "%s, 0, 0.5,"),
    "excel.csv": lines("\ufeffsep=;\r\nRun 7;;\r\n;;\r\nLogit 0;Logit 1;Label;", "0,5;0;%s;\r\n;;;", "\r\n"),
    "joined.TSV": lines("logit0\tlogit1\tlabel", "5E-1\t0\t%s", labels=["FALSE"] * 3 + ["TRUE"]) * 2,
    "rows.parquet": parquet(ROWS),
    "arrays.npz": npz(logits=np.float16(LOGITS), labels=LABELS),
    "padded.npz": npz(logits=[[0.5, 0, -math.inf]] * 4, label=np.eye(3)[LABELS], type=[b"a"] * 4),
    "strings.npz": npz(logits=LOGITS, label=list(map(str, LABELS))),
}
REFUSED = {
    "label.jsonl": (GOOD + '\n{"logits": [1, 0], "label": 2}', "Line 3 of .* unknown label 2; .* from 0 to 1"),
    "negative.jsonl": (GOOD + '{"logits": [1, 0], "label": -1}', "Line 2 of .* unknown label -1"),
    "unlabelled.jsonl": (GOOD + '{"logits": [1, 0], "label": null}', "Line 2 of .* has no label"),
    "nan.jsonl": (GOOD + '{"logits": [NaN, 0], "label": 1}', "Line 2 of .* NaN logit"),
    "masked.jsonl": (GOOD + '{"logits": [1, 0, -Infinity], "label": 2}', "Line 2 of .* infinite logit for its answer"),
    "shares.jsonl": (GOOD + '{"logits": [1, 0], "label": [1, 0, 0]}', "Line 2 of .* ragged"),
    "nested.jsonl": (GOOD + '{"logits": [1, [0]], "label": 0}', "Line 2 of .* not a flat list"),
    "short.jsonl": (GOOD + '{"logits": [1], "label": 0}', "Line 2 of .* ragged"),
    "long.jsonl": ('{"logits": [1], "label": 0}\n' + GOOD, "Line 2 of .* ragged"),
    "multi.jsonl": ('{"logits": [1, 0], "label": [1, 1]}\n' * 2, r"(?s)2 problems.*--link sigmoid"),
    "cut.jsonl": (GOOD + '{"logits": [1,\n', "Line 2 of .* not JSON"),
    "list.jsonl": (GOOD + "[1, 0]", "Line 2 of .* not an object"),
    "one.jsonl": (GOOD, "One row"),
    "empty.csv": ("\n", "holds no rows"),
    "short.csv": ("title\nlabel,logit_0,logit_1,logit_2\n0,1,2,3\n0,1,2\n", "Line 4 of .* ragged: it has 3 cells"),
    "long.csv": ("logits,label\n[1,0],0\n", "Line 2 of .* ragged"),
    "gap.csv": ("logit_0,logit_1,logit_2,label\n1,,3,0\n", "Line 2 of .* ragged"),
    "nan.csv": ('note,logit_0,logit_1,label\n"two\nlines",1,0,0\n,nan,0,0\n', "Line 4 of .* NaN logit"),
    "quote.csv": ('logits,label\n"[1, 0],0\n[1 0],0\n', "Line 2 of .* not CSV"),
    "comma.csv": ("logits;label\n1,5;0\n", "Line 2 of .* one number or two"),
    "twice.csv": ("logits,label,Label\n1,0,1\n", "`label` twice"),
    "headless.csv": ("1,0,1\n", "no header with `label`"),
    "utf16.csv": ("logits,label\n".encode("utf-16"), "CSV UTF-8"),
    "book.xlsx": (b"PK", "Save the sheet as CSV"),
    "damaged.parquet": (b"PAR1", "not a readable Parquet"),
    "label.parquet": (parquet([*ROWS, {"logits": [1.0, 0.0], "label": 5}]), "Row 5 of .* unknown label 5"),
    "nan.npz": (npz(logits=[[1, 0], [math.nan, 0]], label=[0, 0]), "Row 2 of .* NaN logit"),
    "label.npz": (npz(logits=LOGITS, label=[0, 0, 2, 0]), "Row 3 of .* unknown label 2"),
    "lengths.npz": (npz(logits=LOGITS, label=[0]), "ragged: `label` has 1"),
    "unnamed.npz": (npz(x=LOGITS, y=LABELS), "no array `logits`; it has x, y"),
    "objects.npz": (npz(logits=np.array([[1, 0], [1]], object), label=[0, 0]), "not an .npz of plain arrays"),
    "text.npz": (GOOD, "not an .npz"),
}


@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_same_fit(name, tmp_path):
    assert calibrate(tmp_path, name, SAME[name]).temperature == pytest.approx(0.5 / math.log(3))


@pytest.mark.parametrize("name", REFUSED)
def test_a_fault_is_named_with_its_line(name, tmp_path):
    content, message = REFUSED[name]
    with pytest.raises(RegraftError, match=message):
        calibrate(tmp_path, name, content)
    assert [path.name for path in tmp_path.iterdir()] == [name]
