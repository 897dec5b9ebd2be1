"""Finding what is indexed by token, and rewriting stored ids. The judge is the class, built at two sizes."""

import pytest

from regraft.checkpoint.config import vocab_size, with_vocab_size
from regraft.checkpoint.token_ids import stored_ids, with_token_ids
from regraft.inputs import open_model
from regraft.models.roles import token_tables
from support import tiny

FAMILIES = [name for name, family in tiny.FAMILIES.items() if "input_ids" in family.inputs] + ["whisper"]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tables_are_what_grows_with_the_vocabulary(family, tmp_path):
    model = tiny.build(family)
    small = open_model(tiny.save(model, tmp_path / "small")).base
    config = type(model.config).from_dict(with_vocab_size(small.config, 77))
    large = open_model(tiny.save(type(model)(config), tmp_path / "large")).base
    grown = {name: value.spec.shape.index(77) for name, value in large.tensors.items() if 77 in value.spec.shape}
    assert vocab_size(large.config) == 77
    for checkpoint in (small, large):
        tables = token_tables(checkpoint)
        assert {table.name: table.axis for table in tables} == grown
        assert tables[0].role == "embedding"


def test_every_kind_of_stored_id(base):
    tiny.edit_json(base / "config.json", image_token_index=-200, audio_config={"vocab_size": 9, "pad_token_id": 1})
    tiny.edit_json(
        base / "generation_config.json",
        eos_token_id=[2, 9, 5],
        pad_token_id=9,
        bad_words_ids=[[5, 5], [5, 9]],
        forced_decoder_ids=[[1, None], [2, 5], [3, 9]],
        sequence_bias=[[[5, 6], -1.0]],
    )
    old = open_model(base).base
    assert {stored.role for stored in stored_ids(old)} >= {"bos", "eos", "pad"}
    new = with_token_ids(old, lambda stored: None if stored.id == 9 else stored.id + 10)
    assert new.config == old.config | {"pad_token_id": 10, "bos_token_id": 11, "eos_token_id": 12}
    assert new.json("generation_config.json") == old.json("generation_config.json") | {
        "bos_token_id": 11,
        "eos_token_id": [12, 15],
        "pad_token_id": None,
        "bad_words_ids": [[15, 15]],
        "forced_decoder_ids": [[1, None], [2, 15]],
        "sequence_bias": [[[15, 16], -1.0]],
    }
    assert with_token_ids(old, lambda stored: stored.id).files == old.files
