"""The `deploy` command. Its docstring is the text of `--help`."""

from ticrl.cli.options import collect_keywords


def deploy_model(
    run: str,
    /,
    *,
    host: str | None = None,
    port: int | None = None,
    min_confidence: float | None = None,
    target_precision: float | None = None,
    top_k: int | None = None,
    per_file: bool = False,
    max_upload_mb: float | None = None,
    max_pages: int | None = None,
    max_batch_size: int | None = None,
    timeout: float | None = None,
    replicas: int | None = None,
    address: str | None = None,
    cpus_per_replica: float | None = None,
    gpus_per_replica: float | None = None,
) -> None:
    """Serve a trained model over HTTP, until Ctrl-C: POST /predict, GET /health and GET /docs.

    If the variable TICRL_TOKEN is set, requests must send it as a bearer token.

    Parameters
    ----------
    run
        The output directory of `run` or `fit`.
    host
        The IP address to listen on. Any but loopback requires TICRL_TOKEN. Default: 127.0.0.1.
    port
        The port to listen on. 0 selects a free one. Default: 8000.
    min_confidence
        Withhold the label below this confidence.
    target_precision
        Withhold enough labels for the others to have this precision.
    top_k
        Return this many of the most probable classes.
    per_file
        Return one prediction per file instead of one per page.
    max_upload_mb
        Reject a request of more megabytes. Default: 32.
    max_pages
        Reject a file of more pages. Default: 100.
    max_batch_size
        The maximum number of files that a replica predicts together. Default: 32.
    timeout
        The limit in seconds on a request's upload, and on its prediction. Default: 300.
    replicas
        The number of processes that each hold a copy of the model. Default: 1.
    address
        A cluster's head, as HOST:PORT or auto. Default: a private local Ray instance.
    cpus_per_replica
        The CPUs of each replica. Default without --address: an equal share of this machine's.
    gpus_per_replica
        The GPUs of each replica: 0.5 runs two replicas per GPU, and 0 disables GPUs.
    """
    keywords = collect_keywords(**locals())

    from ticrl.workflows.deploy import deploy

    with deploy(**keywords) as deployment:
        deployment.wait()
