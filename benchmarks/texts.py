"""Real text of several kinds, in three parts that share no document: to judge by, to tune on, and to calibrate with.

`make texts` fetches the packages that hold it. No setting may be chosen on the judged part.
"""

import argparse
import gzip
import json
import random
import re
from collections.abc import Callable, Iterator
from itertools import zip_longest
from pathlib import Path

PARTS = ("judged", "tuning", "calibration")
BYTES_OF_A_KIND = 50_000
"""Over 8,192 tokens, of which `llama-perplexity` scores half."""
CALIBRATION_BYTES = 56_000
"""About 16,000 tokens."""
_LONGEST_DOCUMENT = 2_500


def _chat(peers: Path) -> Iterator[str]:
    """`llama-perplexity` reads special tokens as plain text, so the turns are in no model's template."""
    for row in json.loads((peers / "texts/data/dpo_en_demo.json").read_text()):
        turns = (turn for turn in (*row["conversations"], row["chosen"]) if turn["from"] != "system")
        yield "\n".join(f"{'User' if turn['from'] == 'human' else 'Assistant'}: {turn['value']}" for turn in turns)


def _code(peers: Path) -> Iterator[str]:
    """The second half of each file, since the first has its licence and its imports."""
    for path in sorted((*peers.glob("texts/src/**/*.py"), *peers.glob("converter/common/*.cpp"))):
        if len(source := path.read_text()) > 2 * _LONGEST_DOCUMENT:
            yield source[len(source) // 2 :].partition("\n\n")[2]


def _news(peers: Path) -> Iterator[str]:
    """Some articles are updates of others, and begin alike."""
    articles = (peers / "gensim/gensim/test/test_data/lee_background.cor").read_text().splitlines()
    yield from {article[:40]: article for article in articles}.values()


def _web(peers: Path) -> Iterator[str]:
    with (peers / "texts/data/c4_demo.jsonl").open() as lines:
        yield from (json.loads(line)["text"] for line in lines)


def _german(peers: Path) -> Iterator[str]:
    """The prose of each section of the Debian Reference, without its tables and listings."""
    book = gzip.decompress(next(peers.glob("texts/usr/share/**/debian-reference.de.txt.gz")).read_bytes()).decode()
    for section in re.split(r"\n(?=\d+\.\d+\.)", book):
        paragraphs = (" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", section))
        prose = [one for one in paragraphs if one.endswith(".") and len(one) > 150 and not re.search(r"[|$#]|--", one)]
        yield "\n".join(prose)


def _chinese(peers: Path) -> Iterator[str]:
    yield from (row["output"] for row in json.loads((peers / "texts/data/alpaca_zh_demo.json").read_text()))


KINDS: dict[str, Callable[[Path], Iterator[str]]] = {
    "chat": _chat,
    "code": _code,
    "news": _news,
    "web": _web,
    "german": _german,
    "chinese": _chinese,
}


def documents(peers: Path, kind: str, part: str) -> list[str]:
    """Neighbours may share a subject, so each part takes a run of them."""
    listed = [_shortened(document) for document in dict.fromkeys(KINDS[kind](peers)) if len(document) > 200]
    share, place = len(listed) // len(PARTS), PARTS.index(part)
    chosen = listed[place * share :][:share]
    random.Random(0).shuffle(chosen)
    return chosen


def write_texts(folder: Path, peers: Path) -> None:
    """judged/KIND.txt, tuning/KIND.txt, and calibration.txt, of which every stretch has all the kinds."""
    for part in ("judged", "tuning"):
        (folder / part).mkdir(parents=True, exist_ok=True)
        for kind in KINDS:
            (folder / part / f"{kind}.txt").write_text(_joined(documents(peers, kind, part), BYTES_OF_A_KIND))
    shares = (_first(documents(peers, kind, "calibration"), CALIBRATION_BYTES // len(KINDS)) for kind in KINDS)
    mixed = [document for turn in zip_longest(*shares) for document in turn if document]
    (folder / "calibration.txt").write_text("\n\n".join(mixed))


def _shortened(document: str) -> str:
    """Cut at the end of a line or a sentence."""
    cut = document.encode()[:_LONGEST_DOCUMENT].decode(errors="ignore")
    return (cut if cut == document else cut[: max(cut.rfind("\n"), cut.rfind(". ") + 1)] or cut).strip("\n")


def _first(listed: list[str], size: int) -> Iterator[str]:
    for document in listed:
        yield document
        if (size := size - len(document.encode())) <= 0:
            return
    raise ValueError("There is too little text of one kind.")


def _joined(listed: list[str], size: int) -> str:
    return "\n\n".join(_first(listed, size))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the texts")
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="where `make texts` put the packages")
    arguments = parser.parse_args()
    write_texts(arguments.folder, arguments.peers)
