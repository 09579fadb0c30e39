"""The scheduler, the callback and the stopper that Tune calls on the driver."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.result import SHOULD_CHECKPOINT
from ray.tune.schedulers import ASHAScheduler

from ticrl.tuning.trainable import STATES_KEY, STEP_KEY, TuneSpace
from ticrl.tuning.trial_store import TrialStore

_HOOKS_BY_CLASS: ContextVar[dict[type, object]] = ContextVar("hooks_by_class")


@contextmanager
def register_hooks(*hooks: object) -> Iterator[None]:
    """Within the block, unpickling a hook returns that one of `hooks` which has its class."""
    token = _HOOKS_BY_CLASS.set({type(hook): hook for hook in hooks})
    try:
        yield
    finally:
        _HOOKS_BY_CLASS.reset(token)


def _get_registered_hook(hook_class: type) -> object:
    return _HOOKS_BY_CLASS.get({}).get(hook_class)


class _RegisteredHook:
    """`Tuner.restore` unpickles the hooks, which must refer to the store of the current process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_registered_hook, (type(self),)


class ProtectedAshaScheduler(_RegisteredHook, ASHAScheduler):
    """ASHA, except that the trial with `space.first_config` is never stopped."""

    def __init__(self, space: TuneSpace) -> None:
        super().__init__(STEP_KEY, max_t=10**6, grace_period=2, reduction_factor=2)
        self._space = space

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(tune_controller, trial, result)
        is_protected = self._space.decode_config(trial.config) == self._space.first_config
        return self.CONTINUE if is_protected else decision


class StoreCallback(_RegisteredHook, tune.Callback):
    """Writes the trials' configs and states to a `TrialStore`."""

    def __init__(
        self,
        store: TrialStore,
        space: TuneSpace,
        scheduler: ASHAScheduler | None,
        on_complete: Callable[[], None],
    ) -> None:
        self._store, self._space = store, space
        self._scheduler, self._on_complete = scheduler, on_complete
        self._is_restored = False
        self.has_started = False
        """Whether Tune's event loop has started."""
        self.has_failed = False
        """Whether a trial has failed after all of its retries."""

    def get_state(self) -> dict[str, Any]:
        """Return ASHA's rungs, which Tune's snapshot would otherwise omit."""
        return {"scheduler": vars(self._scheduler) if self._scheduler else {}}

    def set_state(self, state: dict[str, Any]) -> None:
        self._is_restored = True
        if self._scheduler:
            vars(self._scheduler).update(state["scheduler"])

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self.has_started = True

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if self._is_restored:
            # A restored experiment reorders its trials, and may lack the store's last ones.
            if (config := self._space.decode_config(trial.config)) not in self._store.configs:
                self._store.add_config(config)
            return
        # Trials may start out of order, and the index must keep the order of their creation.
        for new_trial in trials[len(self._store.configs) : trials.index(trial) + 1]:
            self._store.add_config(self._space.decode_config(new_trial.config))

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        if result["done"]:
            result[SHOULD_CHECKPOINT] = False
        for state in result.pop(STATES_KEY):
            new_state = replace(state, checkpoint=None) if result["done"] else state
            self._store.save_state(self._space.decode_config(trial.config), new_state)

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        for checkpoint_directory in Path(trial.path).glob("checkpoint_*"):
            shutil.rmtree(checkpoint_directory, ignore_errors=True)
        self._on_complete()

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self.has_failed = True


@dataclass
class SweepStopper(_RegisteredHook, tune.Stopper):
    """Stops the sweep after a failure, or when its trials have run for `limit_seconds` in total."""

    store: TrialStore
    callback: StoreCallback
    limit_seconds: float
    requires_result: bool

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        may_stop = bool(self.store.states) or not self.requires_result
        is_expired = may_stop and self.store.elapsed_seconds >= self.limit_seconds
        return is_expired or self.callback.has_failed
