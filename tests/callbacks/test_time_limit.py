from datetime import timedelta

from lightning.pytorch.callbacks import LambdaCallback, Timer


def test_time_limit_stops_after_step_without_broadcast(fit_module, monkeypatch):
    timer, broadcasts = Timer(timedelta(hours=1)), []

    def expire_timer(trainer, *_):
        monkeypatch.setattr(trainer.strategy, "broadcast", lambda value: broadcasts.append(value) or value)
        if trainer.global_step == 2:
            monkeypatch.setattr(timer, "time_elapsed", lambda *_: 7200)

    callbacks = [timer, LambdaCallback(on_train_batch_start=expire_timer)]
    module = fit_module({"objective": "dpo"}, {"token_budget": 40}, {"callbacks": callbacks})
    assert module.trainer.global_step == 3
    assert not any(isinstance(value, bool) for value in broadcasts)
