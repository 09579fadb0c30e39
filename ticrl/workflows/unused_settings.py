"""Tell the user about provided settings that have no effect on a command."""

from collections.abc import Collection, Iterable, Iterator

from ticrl.console import log_message
from ticrl.training.config import PROBE_MODEL
from ticrl.workflows.config import RunConfig

_AGENT_PREFIXES = ("agent.", "learner.", "reward.", "noise.")
_FIT_PREFIXES = ("classifier.", "schedule", "pacing.", "deliver")
_TEACHER_SETTINGS = tuple(
    f"{group}.{name}"
    for group in ("classifier", "learner")
    for name in ("teacher_weight", "distillation_weight")
)
_RAMP_SCHEDULES = {"linear", "step", "root", "ceiling", "self-paced", "acl"}
_SCHEDULES_BY_SETTING = {
    "pacing.start": _RAMP_SCHEDULES | {"ema"},
    "pacing.ramp": _RAMP_SCHEDULES,
    "pacing.margin": {"ceiling"},
    "pacing.share": {"subset", "resample"},
}


def log_unused_settings(
    names: Iterable[str],
    config: RunConfig,
    *,
    trains_agent: bool = False,
    schedules: Collection[str] = (),
) -> None:
    """Log those of the dotted `names` that have no effect, with the reason.

    `schedules` are those of the classifiers that the command trains.
    """
    remaining = sorted(names)
    for prefixes, reason in _iter_unused_prefixes(config, trains_agent, schedules):
        if unused := [name for name in remaining if name.startswith(prefixes)]:
            log_message(f"Ignoring {', '.join(unused)}: {reason}.")
            remaining = [name for name in remaining if name not in unused]


def _iter_unused_prefixes(
    config: RunConfig, trains_agent: bool, schedules: Collection[str]
) -> Iterator[tuple[tuple[str, ...], str]]:
    if not trains_agent:
        # A fit takes its first threshold from `agent.control`, and checks the rest of it.
        fields = [name for name in type(config.agent).model_fields if name != "control"]
        agent_prefixes = tuple(f"agent.{name}" for name in fields) if schedules else ("agent.",)
        yield (*agent_prefixes, *_AGENT_PREFIXES[1:]), "this command trains no agent"
    if not schedules:
        yield _FIT_PREFIXES, "this command trains no classifier"
    if config.classifier.model == PROBE_MODEL:
        fields = [name for name in type(config.classifier).model_fields if name != "model"]
        prefixes = (*(f"classifier.{name}" for name in fields), *_FIT_PREFIXES[1:])
        yield prefixes, f"the model `{PROBE_MODEL}` has no training"
    for name, users in _SCHEDULES_BY_SETTING.items():
        if users.isdisjoint(schedules):
            yield (name,), f"it applies to the schedules {', '.join(sorted(users))}"
    if set(schedules) == {"standard"}:
        yield _TEACHER_SETTINGS[:2], "the schedule `standard` trains on the given labels"
    measurer = config.measurer
    if measurer.name != "teacher":
        yield ("measurer.quality", *_TEACHER_SETTINGS), f"the measurer is `{measurer.name}`"
    if measurer.backbone:
        yield ("measurer.quality",), "measurer.backbone names the encoder"
    if measurer.name == "paper":
        yield ("measurer.image_size", "measurer.class_shares"), "the measurer is `paper`"
    else:
        yield ("measurer.loss_backbone",), "it applies to the measurer `paper`"
    if measurer.weights:
        yield ("measurer.draw", "measurer.concentration"), "measurer.weights is set"
    if config.reward.schedule != "constant":
        yield ("reward.weight",), "it applies to the reward `constant`"
    if not config.label_noise:
        yield ("label_noise_kind",), "label_noise is 0"
