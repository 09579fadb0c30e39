import pytest

from ticrl.workflows.context import RunContext

FIT = {"schedules": ["agent"]}


def get_message(capsys, settings, **steps):
    RunContext.create("pages", **settings).log_unused_settings(**steps)
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "steps", "name"),
    [
        ({"learner": {"epochs": 2}}, FIT, "learner.epochs"),
        ({"cycles": 3}, FIT, "agent.cycles"),
        ({"epochs": 2}, {"trains_agent": True}, "classifier.epochs"),
        ({"model": "probe", "epochs": 2}, FIT, "classifier.epochs"),
        ({"pacing": {"margin": 0.1}}, FIT, "pacing.margin"),
        ({"measurer": "paper", "quality": "fast"}, {}, "measurer.quality"),
        ({"classifier": {"teacher_weight": 0.5}}, {"schedules": ["standard"]}, "classifier.teach"),
        ({"label_noise_kind": "pair"}, {}, "label_noise_kind"),
    ],
)
def test_setting_without_effect_is_named(capsys, settings, steps, name):
    assert f"Ignoring {name}" in get_message(capsys, settings, **steps)


@pytest.mark.parametrize(
    "settings",
    [{"preset": "paper"}, {"agent": {"control": {"start": 0.5}}}, {"epochs": 2, "quality": "fast"}],
)
def test_effective_settings_and_presets_give_no_message(capsys, settings):
    assert get_message(capsys, settings, **FIT) == ""
