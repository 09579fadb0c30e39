# From the repository's root:  docker build --file cluster/Dockerfile --tag YOUR_REGISTRY/ticrl:0.1.0 .
#
# One image serves CPU and GPU nodes, since torch's wheels bring their own CUDA libraries.
FROM rayproject/ray:2.61.0-py314-cpu

USER root
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tesseract-ocr \
    && rm -rf /var/lib/apt/lists/*
USER ray

ENV HF_HOME=/home/ray/huggingface \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0

COPY --chown=ray pyproject.toml README.md /home/ray/source/
COPY --chown=ray ticrl /home/ray/source/ticrl
COPY --chown=ray tune_jobs /home/ray/source/tune_jobs

# The launcher's autoscaler needs boto3.
RUN pip install --no-cache-dir "/home/ray/source[lightning,mlflow,ocr,onnx,transformers]" boto3

# The default weights are in the image, so that no node needs internet access.
RUN ticrl cache fetch google/siglip-base-patch16-224 timm/resnet18.tv_in1k
