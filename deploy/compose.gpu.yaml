# Puts the workers on NVIDIA GPUs:
#   docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
#
# Containers with pid namespaces of their own have no CUDA IPC. So KV goes over TCP, through pinned
# host memory on each rank.

x-worker: &worker
  build:
    target: cuda
  shm_size: 8gb # NCCL keeps its buffers between ranks in shared memory.
  ulimits:
    memlock: -1
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: all
            capabilities: [gpu]

services:
  prefill:
    <<: *worker
    environment:
      CUDA_VISIBLE_DEVICES: ${PREFILL_GPUS:-0}
      UCX_TLS: tcp,cuda_copy

  decode:
    <<: *worker
    environment:
      CUDA_VISIBLE_DEVICES: ${DECODE_GPUS:-1}
      UCX_TLS: tcp,cuda_copy
