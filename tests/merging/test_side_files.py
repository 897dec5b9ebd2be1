"""A merge's config, tokenizer, template and stop tokens, as stock transformers reads them."""

import json

import pytest
import torch
import transformers as tf

import regraft
from regraft import RegraftError
from regraft.engine import progress
from support import tiny
from support.embedders import POOLING, embedder
from support.merges import said

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture
def make(tmp_path):
    def saved(name, *, stop="</s>", template=None, added=(), **settings):
        tokenizer = tiny.tokenizer(chat_template=template)
        tokenizer.add_special_tokens({"additional_special_tokens": list(added), "eos_token": stop})
        model = tiny.build(eos_token_id=tokenizer.eos_token_id, vocab_size=len(tokenizer), **settings)
        return tiny.save(tokenizer, tiny.save(tiny.disturb(model, seed=len(name)), tmp_path / name))

    return saved


def prompting(folder):
    tokenizer, stops = tf.AutoTokenizer.from_pretrained(folder), tiny.load(folder).generation_config.eos_token_id
    return tokenizer.chat_template, tokenizer.convert_ids_to_tokens(stops if isinstance(stops, list) else [stops])


def in_older_spelling(folder, **fields):
    config = tiny.read_json(folder / "config.json")
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    del config["mlp_bias"]
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


def on_base(base, out, *models, **options):
    return regraft.merge(models, out, base=base, **{"method": "task_arithmetic", "overwrite": True} | options)


class TestPrompting:
    @pytest.mark.parametrize("method", ["task_arithmetic", "model_stock", "tsv"])
    def test_what_the_fine_tunes_agree_on_wins(self, make, out, method):
        chats = [make(name, stop="w5", template="T") for name in ("a", "bb")]
        result = on_base(make("base"), out, *chats, method=method)
        assert (prompting(out), result.warnings) == (("T", ["w5"]), [])
        assert tiny.load(out).config.eos_token_id == tf.AutoTokenizer.from_pretrained(out).eos_token_id == 5

    def test_a_template_that_was_left_as_the_bases_has_no_say(self, make, out):
        base, kept, changed = make("base", template="old"), make("a", template="old"), make("bb", template="new")
        assert not on_base(base, out, kept, changed, weights=[0.9, 0.1]).warnings
        assert prompting(out) == ("new", ["</s>"])

    @pytest.mark.parametrize("method", ["linear", "slerp"])
    def test_the_heaviest_chat_model_gives_the_template_and_all_their_stops(self, make, out, method):
        a, b = make("a", stop="w5", template="A"), make("bb", stop="w6", template="B")

        class Early(progress.Display):
            def warn(self, message):
                heard.append((message, list(out.parent.glob("**/.out*/**/*.safetensors"))))

        heard, shown = [], progress.display.set(Early())
        try:
            (warning,) = regraft.merge([a, b], out, method=method, weights=[0.3, 0.7]).warnings
        finally:
            progress.display.reset(shown)
        assert heard[0] == (warning, [])
        assert prompting(out) == ("B", ["w6", "w5"])
        result = regraft.merge([a, b], out, method=method, weights=[0.3, 0.7], files_from=a, overwrite=True)
        assert said(result.warnings, "the chat template; the stop tokens")
        assert prompting(out) == ("A", ["w5"])

    def test_an_average_with_the_base_chats(self, make, out):
        assert not regraft.merge([make("base"), make("a", stop="w5", template="T")], out).warnings
        assert prompting(out) == ("T", ["w5", "</s>"])

    def test_a_model_that_is_subtracted_has_no_say(self, make, out):
        on_base(make("base"), out, make("a", stop="w5", template="T"), weights=[-1])
        assert prompting(out) == (None, ["</s>"])

    def test_each_ones_added_tokens_keep_their_rows_and_stop(self, make, out):
        a, b = make("a", stop="<end>", template="A"), make("bb", stop="<eot>", added=["<tool>"])
        assert not on_base(make("base"), out, a, b, weights=[1, 1]).warnings
        assert prompting(out) == ("A", ["<end>", "<eot>"])
        for folder, token in ((a, "<end>"), (b, "<eot>"), (b, "<tool>")):
            rows = (
                tiny.load(own).lm_head.weight[tf.AutoTokenizer.from_pretrained(own).encode(token)]
                for own in (out, folder)
            )
            torch.testing.assert_close(*rows)

    def test_a_fine_tune_that_was_saved_without_a_tokenizer(self, make, out):
        tuned = make("a", stop="w5", template="T")
        for file in tuned.glob("tokenizer*"):
            file.unlink()
        on_base(make("base"), out, tuned)
        assert prompting(out) == ("T", ["w5"])

    def test_an_adapter_brings_its_own(self, make, adapter, out):
        base = make("base")
        tiny.save(tiny.tokenizer(eos_token="w5", chat_template="T"), adapter)
        on_base(base, out, f"{base}+{adapter}")
        assert prompting(out) == ("T", ["</s>", "w5"])

    def test_the_bases_tokenizer_does_not_cost_the_template(self, make, out):
        models = [{"model": make("a", stop="w5", template="T"), "parameters": {"weight": 1}}]
        recipe = {"merge_method": "ties", "base_model": make("base"), "models": models, "tokenizer_source": "base"}
        regraft.merge(recipe, out)
        assert prompting(out) == ("T", ["w5"])

    def test_a_built_in_template_stops_at_its_end_of_turn(self, make, out):
        models = [{"model": make("a", added=["<|im_end|>"]), "parameters": {"weight": 1}}]
        regraft.merge({"merge_method": "linear", "models": models, "chat_template": "chatml"}, out)
        assert prompting(out)[1] == ["</s>", "<|im_end|>"]


class TestConfigs:
    @pytest.mark.parametrize("older", ["base", "a", "neither"])
    def test_a_changed_rope_is_taken_in_either_spelling(self, make, out, older):
        rope = YARN | {"rope_theta": 5e5}
        base, a = make("base"), make("a", rope_parameters=rope, max_position_embeddings=256)
        if older != "neither":
            in_older_spelling(base) if older == "base" else in_older_spelling(a, rope_scaling=YARN)
        assert not on_base(base, out, make("bb", rms_norm_eps=1e-3), a).warnings
        config = tiny.load(out).config
        assert (config.rope_parameters, config.max_position_embeddings, config.rms_norm_eps) == (rope, 256, 1e-3)

    def test_other_maths_is_refused(self, make, out):
        a, b = (in_older_spelling(make(name), rope_theta=theta) for name, theta in (("a", 5e5), ("bb", 1e6)))
        with pytest.raises(RegraftError, match=r"rope_theta \(500000.0 in .*a, 1000000.0 in .*bb\).*--files-from"):
            on_base(make("base"), out, a, b)
        gelu = make("ccc", hidden_act="gelu")
        with pytest.raises(RegraftError, match="hidden_act"):
            regraft.merge([make("base"), gelu], out)
        assert said(regraft.merge([make("base"), gelu], out, files_from=gelu).warnings, "hidden_act")
        assert tiny.load(out).config.hidden_act == "gelu"

    def test_defaults_remarks_and_lengths_are_no_disagreement(self, make, out):
        a = make("a", max_position_embeddings=128, run_name="first", pretraining_tp=2)
        assert not regraft.merge([a, in_older_spelling(make("bb", run_name="second"))], out).warnings
        assert tiny.load(out).config.max_position_embeddings == 64

    def test_the_pooling_that_a_fine_tune_chose(self, tmp_path, out):
        pooling = POOLING | {"pooling_mode_cls_token": True}
        tuned = embedder(tmp_path / "tuned", 1, pooling=pooling)
        assert not on_base(embedder(tmp_path / "base", 0), out, tuned).warnings
        assert tiny.read_json(out / "1_Pooling/config.json") == pooling
