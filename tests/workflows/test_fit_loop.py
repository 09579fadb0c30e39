"""The metrics that the training loop logs and sends to its callback."""

import re
from unittest.mock import Mock

from ticrl.storage.tables import read_table
from ticrl.workflows.fit_loop import CheckpointManager, RoundLogger
from ticrl.workflows.run_directory import RunDirectory

# Every third round and the last one validate, and the others repeat the previous values.
HISTORY = [
    {
        "round": index + 1,
        "page_views": 10 * (index + 1),
        "train_loss": 0.5,
        "train_accuracy": 0.75,
        "val_loss": 1 / (1 + index // 3 + (index == 49)),
        "val_accuracy": 0.5,
    }
    for index in range(50)
]


def test_only_validated_rounds_are_logged(capsys):
    logger = RoundLogger(total_views=500)
    for round_count in range(1, 51):
        logger.maybe_log(HISTORY[:round_count])
    messages = capsys.readouterr().err
    rounds = [int(number) for number in re.findall(r"Round (\d+)", messages)]
    assert rounds == [1, 7, 10, 16, 22, 25, 31, 37, 40, 46, 50]
    assert messages.startswith(
        "Round 1 (2%): training loss 0.500, accuracy 75.0%; validation loss 1.000, accuracy 50.0%."
    )


def test_callback_gets_only_measured_validation_metrics(tmp_path):
    callback = Mock()
    CheckpointManager(RunDirectory(tmp_path), callback).maybe_save(lambda: {"history": HISTORY[:5]})
    (history,) = callback.log_history.call_args.args
    assert history.dropna(subset="val_accuracy")["round"].tolist() == [1, 4]
    assert history["train_loss"].notna().all()
    assert read_table(tmp_path / "history.csv")["val_accuracy"].notna().all()
