"""Settings from files, presets and keywords."""

import pytest

from ticrl import InputError
from ticrl.workflows.context import RunContext


def load_config(tmp_path, content, **keywords):
    (tmp_path / "settings.yaml").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return RunContext.create("data", config=tmp_path / "settings.yaml", **keywords).config


@pytest.mark.parametrize(
    "content",
    [
        "classifier:\n  learning_rate: 3e-4\n  epochs: 4\n",
        "\ufeffclassifier:\r\n  learning_rate: 0.0003  # low\r\n\r\n  epochs: 4.0\r\n",
        "---\nclassifier.learning-rate: '3E-4'\nepochs: 04\nnoise:\n",
        "epochs: 4\nclassifier: {learning_rate: 3.e-4}\n".encode("utf-16"),
    ],
)
def test_equivalent_yaml_files_resolve_to_same_config(tmp_path, content):
    expected = RunContext.create("data", epochs=4, classifier={"learning_rate": 0.0003}).config
    assert load_config(tmp_path, content) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("noise:\n  sigam: 1\n", "Did you mean noise.sigma"),
        ("tau: 0.1\n", "Did you mean agent.tau"),
        ("noise.sigma: 0,5\n", "noise.sigma = '0,5'"),
        ("label_noise: 30\n", "label_noise = 30"),
        ("epochs: true\n", "epochs = True"),
        ("epochs: .nan\n", "finite"),
        ("epochs: 1\nepochs: 2\n", "duplicate key.*line 2"),
        ("epochs: 1\nclassifier:\n  epochs: 2\n", "classifier.epochs is given twice"),
        ("noise:\n\tsigma: 1\n", "line 2"),
        ("epochs:4\n", "space after the colon"),
        ("preset: papr\n", "no preset 'papr'"),
        ("measurer.weights: [0, 0, 0, 0, 0]\n", "weights must be above 0"),
        ("model: head\n", "not classifier.model"),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        load_config(tmp_path, content)


def test_keywords_override_file_and_file_overrides_preset(tmp_path):
    config = load_config(tmp_path, "preset: paper\nnoise.theta: 0.5\nepochs: 3\n", epochs=7)
    assert (config.noise.sigma, config.noise.theta, config.classifier.epochs) == (0.8, 0.5, 7)


def test_paper_preset_has_published_values():
    config = RunContext.create("data", preset="paper").config
    agent = config.agent
    assert config.noise.model_dump() == {
        "theta": 0.2,
        "sigma": 0.8,
        "target": 0.2,
        "target_clip": 0.5,
    }
    assert (agent.tau, agent.actor_learning_rate, agent.critic_learning_rate) == (0.01, 3e-4, 3e-4)
    assert (agent.control.max_step, agent.patience, agent.selection) == (0.01, 5, "paper")
    assert (config.measurer.name, config.measurer.get_loss_weight()) == ("paper", 0.5)
    assert (config.reward.schedule, config.classifier.image_size) == ("linear", 224)
