import traceback

import pytest
import ray
from ray.exceptions import WorkerCrashedError

from ticrl.errors import InputError, MissingExtraError
from ticrl.runtime.errors import WorkerError, retry_on_worker_failure
from ticrl.runtime.session import ray_session


def call_in_task(raise_error):
    ray.get(ray.remote(raise_error).remote())


def call_in_nested_task(raise_error):
    ray.get(ray.remote(num_cpus=0)(lambda: ray.get(ray.remote(raise_error).remote())).remote())


def call_in_actor_constructor(raise_error):
    class Worker:
        def __init__(self):
            raise_error()

        def work(self): ...

    ray.get(ray.remote(Worker).remote().work.remote())


def call_in_ray_data(raise_error):
    import ray.data

    ray.data.range(1).map_batches(lambda _: raise_error()).take_all()


CALLERS = [call_in_task, call_in_nested_task, call_in_actor_constructor, call_in_ray_data]


def capture_error(caller, error_class, *arguments):
    def raise_error():
        raise error_class(*arguments)

    with pytest.raises(Exception) as exc_info, ray_session(), ray_session():
        caller(raise_error)
    return exc_info.value


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.usefixtures("ray_cluster")
def test_input_error_is_unwrapped(caller):
    error = capture_error(caller, InputError, "No such class:\nmemo")
    assert (type(error), str(error)) == (InputError, r"No such class:\nmemo")


@pytest.mark.parametrize("caller", [call_in_task, call_in_ray_data])
@pytest.mark.usefixtures("ray_cluster")
def test_input_error_subclass_is_unwrapped(caller):
    error = capture_error(caller, MissingExtraError, "onnx is not installed.")
    assert (type(error), str(error)) == (InputError, "onnx is not installed.")


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.usefixtures("ray_cluster")
def test_other_errors_become_worker_error_with_one_traceback(caller):
    error = capture_error(caller, ZeroDivisionError, "the cause")
    formatted = "".join(traceback.format_exception(error))
    assert type(error) is WorkerError
    assert formatted.count("ZeroDivisionError: the cause") == 1
    assert "raise error_class(*arguments)" in formatted


@pytest.mark.usefixtures("ray_cluster")
def test_driver_errors_propagate_unchanged():
    error = capture_error(lambda raise_error: raise_error(), KeyError, "own")
    assert (type(error), error.args) == (KeyError, ("own",))


def test_retry_continues_while_progress_advances():
    checkpoints = []

    def run_attempt():
        if len(checkpoints) == 5:
            return "finished"
        checkpoints.append("checkpoint")
        raise WorkerCrashedError

    assert retry_on_worker_failure(run_attempt, lambda: len(checkpoints)) == "finished"


def test_retry_stops_after_three_failures_without_progress():
    attempts = []

    def run_attempt():
        attempts.append("attempt")
        raise WorkerCrashedError

    with pytest.raises(WorkerCrashedError):
        retry_on_worker_failure(run_attempt, lambda: 0)
    assert len(attempts) == 3
