"""`TrainingState` and `BindingCallback`."""

import copy
import re
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch
import transformers as tf

import regraft
from regraft import BindingCallback, RegraftError, TrainingState
from support import ROOT, resumable, tiny


def test_a_run_resumed_in_a_new_process_is_the_same_run(out, tmp_path):
    parts = resumable.setup(seed=4)
    resumable.train(*parts, range(5))
    TrainingState.capture(*parts, {"batch": 5}).save(out)
    losses = resumable.train(*parts, range(5, resumable.BATCHES))
    command = [sys.executable, "-m", resumable.__name__, out, tmp_path / "result", str(torch.get_num_threads())]
    subprocess.run(command, check=True, cwd=ROOT / "tests")
    resumed_losses, weights = torch.load(tmp_path / "result")
    assert resumed_losses == losses
    torch.testing.assert_close(weights, parts[0].state_dict(), atol=0, rtol=0)
    assert regraft.verify(out).ok


def test_numpy_scalars_are_captured(out):
    def setup():
        model, optimizer, _ = resumable.setup(seed=4)
        return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step))

    parts, fresh = setup(), setup()
    resumable.train(*parts, range(3))
    state = {"best": np.float32(0.5), "seen": [np.int64(3), (np.bool_(True),)], np.int64(1): np.str_("a")}
    TrainingState.capture(*parts, state).save(out)
    assert TrainingState.load(out).restore_into(*fresh) == {"best": 0.5, "seen": [3, (True,)], 1: "a"}
    assert fresh[2].get_last_lr() == parts[2].get_last_lr()


class TestRefusals:
    @pytest.fixture
    def state(self):
        parts = resumable.setup(seed=4)
        resumable.train(*parts, range(4))
        return TrainingState.capture(*parts)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda model, optimizer, _: (model, optimizer), "The scheduler was OneCycleLR, and is now none"),
            (lambda model, _, own: (model, torch.optim.SGD(model.parameters()), own), "was AdamW, and is now SGD"),
            (lambda model, _, own: (model, torch.optim.AdamW(list(model.parameters())[:9]), own), "other parameters"),
            (lambda model, *rest: (model.requires_grad_(False), *rest), "pending gradient for .* not trainable"),
            (lambda model, *rest: (tiny.disturb(model, "shared"), *rest), "another base"),
        ],
    )
    def test_nothing_changes(self, change, message, state):
        parts = change(*resumable.setup(seed=5))
        weights, generator = copy.deepcopy(parts[0].state_dict()), torch.get_rng_state()
        with pytest.raises(RegraftError, match=message):
            state.restore_into(*parts)
        torch.testing.assert_close(parts[0].state_dict(), weights, atol=0, rtol=0)
        assert not parts[1].state
        assert torch.get_rng_state().equal(generator)

    def test_a_late_failure_is_rolled_back(self, state, monkeypatch):
        model, optimizer, scheduler = resumable.setup(seed=5)
        monkeypatch.setattr(state.record, "_assign", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            state.restore_into(model, optimizer, scheduler)
        assert (len(optimizer.state), scheduler.last_epoch) == (0, 0)

    @pytest.mark.parametrize(
        ("state", "message"),
        [
            ({"where": subprocess.CompletedProcess([], 0)}, "state['where'] is a CompletedProcess"),
            ({"data": [0, {"order": np.arange(3)}]}, "state['data'][1]['order'] is a ndarray"),
            ({"losses": defaultdict(list, a=[np.float32(1)])}, "state['losses'] is a defaultdict"),
            ({"next": lambda: 0}, "state['next'] is a function"),
        ],
    )
    def test_state_that_needs_pickled_code(self, state, message):
        with pytest.raises(RegraftError, match=re.escape(message)):
            TrainingState.capture(*resumable.setup(seed=4), state)

    @pytest.mark.parametrize("has_receipt", [True, False])
    def test_a_file_that_would_run_code(self, has_receipt, state, out, tmp_path):
        class Payload:
            def __reduce__(self):
                return (open, (str(tmp_path / "ran"), "w"))

        state.save(out)
        torch.save(Payload(), out / "regraft_training.pt")
        if not has_receipt:
            (out / "regraft.json").unlink()
        with pytest.raises(RegraftError, match="damaged"):
            TrainingState.load(out)
        assert not (tmp_path / "ran").exists()


class TestCallback:
    def trainer(self, folder, model=None, bound=True, **options):
        model = tiny.with_lora(model or tiny.build(), target_modules=["q_proj"], task_type="CAUSAL_LM")
        rows = [{"input_ids": ids, "labels": ids} for ids in tiny.IDS["input_ids"]]
        settings = {"max_steps": 4, "save_steps": 2, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
        arguments = tf.TrainingArguments(folder, **settings, **options)
        return tf.Trainer(
            model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=[BindingCallback("v1")] * bound
        )

    @pytest.mark.parametrize("restores_callbacks", [False, True])
    def test_checkpoints_are_bound_and_resume(self, restores_callbacks, base, tuned, out, tmp_path):
        first = self.trainer(out)
        first.train()
        assert regraft.adapter_check(base, out / "checkpoint-2").bound
        assert not regraft.adapter_check(tuned, out / "checkpoint-2").ok
        regraft.AdapterRecord.load(out / "checkpoint-4").validate_for(first.model, "v1")
        second = self.trainer(tmp_path / "again", restore_callback_states_from_checkpoint=restores_callbacks)
        second.train(str(out / "checkpoint-2"))
        torch.testing.assert_close(second.model.state_dict(), first.model.state_dict())
        assert regraft.adapter_check(base, tmp_path / "again" / "checkpoint-4").bound

    @pytest.mark.parametrize("loads_the_best", [False, True])
    def test_the_final_model_is_bound_by_one_call(self, loads_the_best, base, tuned, out, tmp_path):
        best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, "greater_is_better": True}
        trainer, final = self.trainer(out, **best if loads_the_best else {}), tmp_path / "final"
        (callback,) = (one for one in trainer.callback_handler.callbacks if isinstance(one, BindingCallback))
        trainer.train()
        trainer.save_model(final)
        (warning,) = regraft.adapter_check(tuned, final).warnings
        assert "that you know it was trained on" in warning
        with pytest.raises(RegraftError, match="does not hold the model's"):
            callback.bind(out / ("checkpoint-4" if loads_the_best else "checkpoint-2"))
        callback.bind(final)
        assert regraft.adapter_check(base, final).bound
        assert not regraft.adapter_check(tuned, final).ok

    def test_resuming_on_another_base_or_from_a_damaged_checkpoint(self, out):
        self.trainer(out).train()
        with pytest.raises(RegraftError, match=r"(?s)cannot resume from step 2.*another base"):
            self.trainer(out, tiny.build(seed=1)).train(str(out / "checkpoint-2"))
        tiny.edit_tensors(out / "checkpoint-2", lambda own: own.popitem())
        with pytest.raises(RegraftError, match="did not come back"):
            self.trainer(out).train(str(out / "checkpoint-2"))

    def test_resuming_from_an_unbound_checkpoint_warns(self, out):
        self.trainer(out, bound=False).train()
        with pytest.warns(UserWarning, match="not bound"):
            self.trainer(out).train(str(out / "checkpoint-2"))

    def test_an_unfrozen_norm_stops_the_run_at_its_start(self, out):
        trainer = self.trainer(out)
        trainer.model.base_model.model.model.norm.requires_grad_()
        with pytest.raises(RegraftError, match=r"model\.norm\.weight"):
            trainer.train()
        assert trainer.state.global_step == 0
