# One image for CUDA and CPU: PyTorch's wheels carry the CUDA libraries, and run without a GPU too.
# BASE is any glibc image with bash, in which `python` is Python 3.15 with pip.
ARG BASE=docker.io/library/python:3.15-slim
FROM ${BASE}
ARG PIP_OPTIONS=""
COPY requirements.txt requirements.lock /opt/semibreve/
# pesq has no wheel on PyPI, and a slim base has no C compiler.
RUN command -v gcc || python -m pip download --quiet ${PIP_OPTIONS} --only-binary :all: --no-deps --dest /opt/semibreve pesq \
    || (apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*)
RUN python -m pip install --no-cache-dir ${PIP_OPTIONS} \
    --requirement /opt/semibreve/requirements.txt --constraint /opt/semibreve/requirements.lock
