# Build from the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t kvrelay:cpu .
#   docker build -f deploy/Dockerfile --target cuda -t kvrelay:cuda .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS torch
RUN apt-get update && apt-get install --yes --no-install-recommends g++
RUN python -m venv /opt/kvrelay
ENV PATH=/opt/kvrelay/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/constraints.txt
WORKDIR /source
COPY constraints.txt .
# torch has its own layer, because it is by far the largest and changes least. Its default build
# carries CUDA's libraries. Name one of PyTorch's indexes for a CPU build, or for another CUDA.
ARG TORCH_INDEX_URL=
# Such an index lacks our other pinned packages, and perhaps our version of torch. So only torch
# comes from it, in the newest version up to our pin. An older torch may need an older setuptools.
RUN if [ -n "$TORCH_INDEX_URL" ]; then \
        pinned=$(sed -n 's/^torch==//p' constraints.txt) \
        && sed -i '/^torch==/d; /^setuptools==/d' constraints.txt \
        && pip install --no-deps --index-url "$TORCH_INDEX_URL" "torch>=2.11,<=$pinned" \
        && pip freeze | grep '^torch==' >>constraints.txt; \
    fi \
    && pip install torch

FROM torch AS build-cpu
COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE ./
COPY kvrelay kvrelay
# pip succeeds even if the kernels fail to compile, so `ls` checks that they are there.
RUN pip install '.[otel,vllm-grpc]' \
    && ls /opt/kvrelay/lib/python*/site-packages/kvrelay/kernels/cpu/_portable*.so

FROM build-cpu AS build-cuda
RUN pip install '.[cuda]'

FROM ${BASE} AS runtime
RUN useradd --create-home --uid 10001 --user-group kvrelay \
    && install -d -o kvrelay /models \
    && install -d -o kvrelay -m 700 /secrets /kv-cache
ENV PATH=/opt/kvrelay/bin:$PATH HF_HOME=/models
EXPOSE 8000 50051
ENTRYPOINT ["kvrelay"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0"]

FROM runtime AS cuda
# Triton compiles its launchers with gcc at run time. The other packages let UCX and NCCL use RDMA.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        gcc libc6-dev ibverbs-providers libibverbs1 librdmacm1 \
    && rm -r /var/lib/apt/lists/*
COPY --from=build-cuda /opt/kvrelay /opt/kvrelay
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not add it to the dynamic loader's path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
USER 10001:10001

FROM runtime AS cpu
COPY --from=build-cpu /opt/kvrelay /opt/kvrelay
USER 10001:10001
