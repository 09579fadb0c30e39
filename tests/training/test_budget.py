import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ticrl.training.budget import Budget
from ticrl.training.config import TrainingConfig


@settings(derandomize=True, deadline=None)
@given(
    st.integers(2, 5000),
    st.floats(0.05, 20),
    st.integers(2, 128),
    st.integers(2, 100),
    st.sampled_from([None, 1.0, 2.5]),
)
def test_rounds_and_batches_sum_to_the_budget(
    train_size, epochs, batch_size, rounds, epochs_per_round
):
    config = TrainingConfig(
        epochs=epochs, batch_size=batch_size, rounds=rounds, epochs_per_round=epochs_per_round
    )
    budget, spent_views, round_index = Budget(config, train_size), 0, 0
    while spent_views < budget.total_views:
        views = budget.get_round_views(round_index, spent_views, max(1, train_size // 2))
        batch_sizes = budget.get_batch_sizes(views)
        assert 2 <= min(batch_sizes) <= max(batch_sizes) < 2 * batch_size
        spent_views, round_index = spent_views + sum(batch_sizes), round_index + 1
    assert spent_views == budget.total_views
    assert epochs_per_round or round_index == budget.round_count
    assert budget.get_learning_rate(spent_views) == pytest.approx(0, abs=1e-12)


def test_long_rounds_all_validate():
    budget = Budget(TrainingConfig(model="cnn-small", epochs=4), train_size=2560)
    assert all(budget.should_validate(index, 128) for index in range(budget.round_count))
