"""The command line: a thin layer over `ticrl.workflows`.

Each command imports its workflow when it runs, which keeps `ticrl --help` fast.
"""

import atexit
import errno
import gc
import os
import sys

from cyclopts import App, CycloptsError

from ticrl.cli import commands, predict
from ticrl.errors import InputError
from ticrl.models.device import configure_malloc

app = App(name="ticrl", help="Train classifiers of scanned documents on a learned curriculum.")
app.command(commands.run_demo, name="demo")
app.command(commands.run_pipeline, name="run")
app.command(commands.score_pages, name="score")
app.command(commands.train_agent, name="agent")
app.command(commands.fit_classifier, name="fit")
app.command(predict.predict_labels, name="predict")
app.command(
    "ticrl.cli.evaluate:evaluate_model",
    name="evaluate",
    help="Evaluate a trained model on labeled pages.",
)
app.command("ticrl.cli.deploy:deploy_model", name="deploy", help="Serve a trained model over HTTP.")
app.command(commands.export_classifier, name="export")
app.command(commands.compare_schedules, name="compare")
app.command(commands.run_sweep, name="sweep")
app.command(commands.audit_dataset, name="audit")
app.command(commands.write_report, name="report")
app.command("ticrl.cli.cache:app", name="cache", help="Download weights; list or clear the cache.")
app.command("ticrl.cli.submit:app", name="submit", help="Run any command as a job on a cluster.")
app.command("ticrl.cli.serve:app", name="serve", help="Serve a frozen policy on a cluster.")
app.command("ticrl.cli.doctor:doctor", name="doctor", help="Check this machine or a cluster.")


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments` (default: `sys.argv`). Invalid input exits with status 2."""
    configure_malloc()
    atexit.register(_skip_final_garbage_collection)
    try:
        app(arguments, exit_on_error=False)
    except CycloptsError:
        sys.exit(2)
    except InputError as error:
        print(f"ticrl: {error}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        # As in `ticrl predict ... | head`. Python would raise again when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        sys.exit("ticrl: The disk is full. Free some space, then repeat the command to resume.")


def _skip_final_garbage_collection() -> None:
    """Save the second or more that collecting the objects of torch and Ray takes at exit."""
    # Triton would report its uncollected objects as leaks.
    if "triton" not in sys.modules:
        gc.freeze()
