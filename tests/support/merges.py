"""Inputs for merges, and reading what a merge said."""

import json

from tokenizers import Tokenizer

from support import tiny


def said(messages, *parts):
    return any(all(part in message for part in parts) for message in messages)


def renumber(folder, new_ids):
    content = tiny.read_json(folder / "tokenizer.json")
    content["model"]["vocab"] = {token: new_ids(number) for token, number in content["model"]["vocab"].items()}
    Tokenizer.from_str(json.dumps(content)).save(str(folder / "tokenizer.json"))
