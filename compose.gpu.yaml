# Puts the three workers on one NVIDIA GPU. Name it in COMPOSE_FILE, as docs/deploying.md shows.
x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: 1, capabilities: [gpu] }
  environment: &on-gpu
    BATCHYARD_DEVICE: cuda
    BATCHYARD_DTYPE: ${GPU_DTYPE-bfloat16} # float32 would leave the tensor cores idle

services:
  embedding: *gpu
  reward: *gpu
  # The other two take only what they need. This one fills what they leave with its cache, so it starts last.
  generation:
    <<: *gpu
    environment:
      <<: *on-gpu
      BATCHYARD_MEMORY_FRACTION: ${GENERATION_MEMORY_FRACTION:-0.9}
    depends_on:
      embedding: { condition: service_healthy }
      reward: { condition: service_healthy }
