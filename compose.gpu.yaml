# Puts the three workers on one NVIDIA GPU and divides its memory among them:
#
#   docker compose --file compose.yaml --file compose.gpu.yaml up --detach --wait
x-gpu: &gpu
  resources:
    reservations:
      devices:
        - { driver: nvidia, count: 1, capabilities: [gpu] }

services:
  generation:
    deploy: *gpu
    environment: { BATCHYARD_DEVICE: cuda, BATCHYARD_MEMORY_FRACTION: "0.6" }
  embedding:
    deploy: *gpu
    environment: { BATCHYARD_DEVICE: cuda, BATCHYARD_MEMORY_FRACTION: "0.1" }
  reward:
    deploy: *gpu
    environment: { BATCHYARD_DEVICE: cuda, BATCHYARD_MEMORY_FRACTION: "0.2" }
