"""Serve a run's model over HTTP."""

import os

from ticrl.config_base import validate_config
from ticrl.console import log_message
from ticrl.inference.predictor import Predictor
from ticrl.runtime.context import RayContext
from ticrl.serving.deployment import Deployment
from ticrl.serving.deployment_config import TOKEN_VARIABLE, DeploymentConfig
from ticrl.workflows.run_directory import Location


def deploy(
    run: Location,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    min_confidence: float = 0.0,
    target_precision: float | None = None,
    top_k: int | None = None,
    per_file: bool = False,
    max_upload_mb: float = 32,
    max_pages: int = 100,
    max_batch_size: int = 32,
    timeout: float = 300,
    replicas: int = 1,
    address: str | None = None,
    cpus_per_replica: float | None = None,
    gpus_per_replica: float | None = None,
) -> Deployment:
    """Start an HTTP server for the model of `run`, and return it once its replicas are ready.

    Parameters
    ----------
    run
        The output directory of `run` or `fit`, or the path of a `.safetensors` model file.
    host, port
        The IP address and the port to listen on. Port 0 selects a free one.
    token
        The bearer token that requests must send. Default: the variable `TICRL_TOKEN`.
        It is required unless `host` is a loopback address.
    min_confidence, target_precision, top_k, per_file
        As for `predict`.
    max_upload_mb, max_pages
        The limits on one request's size, in megabytes, and on its file's page count.
    max_batch_size
        The maximum number of files that a replica predicts together.
    timeout
        The limit in seconds on a request's upload, and separately on its prediction.
    replicas
        The number of processes that each hold a copy of the model.
    address
        A cluster's head, as HOST:PORT or auto. Default: a private local Ray instance.
    cpus_per_replica, gpus_per_replica
        The resources of each replica. By default it has one GPU if there are any, and the replicas
        of a private instance divide its CPUs.
    """
    token = token or os.environ.get(TOKEN_VARIABLE) or None
    arguments = locals()
    config = validate_config(
        DeploymentConfig, {name: arguments[name] for name in DeploymentConfig.model_fields}
    )
    ray_context = RayContext(address, replicas, cpus_per_replica, gpus_per_replica)
    predictor = Predictor.load(
        run,
        min_confidence=min_confidence,
        target_precision=target_precision,
        top_k=top_k,
        per_file=per_file,
    )
    deployment = Deployment(predictor, config, ray_context)
    log_message(f"Serving at {deployment.url}/predict. API documentation: {deployment.url}/docs")
    if not config.is_loopback:
        log_message("The token and the documents are not encrypted. Use a proxy that adds TLS.")
    return deployment
