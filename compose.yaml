# The deployed stack, on CPUs. docs/deploying.md says how to start it.
name: batchyard

x-settings: &settings
  BATCHYARD_DATABASE_URL: postgresql+psycopg://batchyard@postgres:5432/batchyard
  BATCHYARD_BROKER_URL: redis://redis:6379/0
  BATCHYARD_ALIVE_FILE: alive
  PGPASSWORD: &password ${POSTGRES_PASSWORD:?choose a database password and put it in .env}
  # A variable without a value is passed on only when it is set.
  BATCHYARD_LEASE_SECONDS:
  BATCHYARD_LOG_FORMAT:
  BATCHYARD_RETENTION_DAYS:
  BATCHYARD_STORAGE_ROOTS:
  BATCHYARD_WEBHOOK_ALLOW:
  BATCHYARD_IMAGE_HOSTS:
  BATCHYARD_WEBHOOK_SECRET:

x-check: &check
  interval: 10s
  timeout: 5s
  retries: 3
  start_period: 1m

# The coordinator touches this file after each sweep, and a worker after each heartbeat.
x-alive: &alive
  <<: *check
  test: [CMD, sh, -c, "find alive -mmin -1 | grep --quiet alive"]

x-part: &part
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 20s
  environment: # a worker has its own, without these
    <<: *settings
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_ENDPOINT_URL:
    AWS_REGION:
  depends_on:
    migrate: { condition: service_completed_successfully }
    redis: { condition: service_healthy }

x-worker: &worker
  <<: *part
  environment:
    <<: *settings
    HF_TOKEN:
  volumes: ["models:/home/batchyard/.cache"]
  healthcheck:
    <<: *alive
    start_period: 30m # the first start downloads the model

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    shm_size: 1gb # parallel queries outgrow Docker's 64 MB
    environment:
      POSTGRES_USER: batchyard
      POSTGRES_PASSWORD: *password
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      <<: *check
      # Over TCP, because the image's first-start set-up already answers on the Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, batchyard]

  redis:
    image: redis:7
    restart: unless-stopped
    volumes: ["queues:/data"]
    healthcheck:
      <<: *check
      test: [CMD, redis-cli, ping]

  migrate:
    <<: *part
    command: [migrate]
    restart: "no"
    depends_on:
      postgres: { condition: service_healthy }

  api:
    <<: *part
    command: [api, --host, 0.0.0.0, --port, "8000"]
    ports: ["${API_ADDRESS:-127.0.0.1:8000}:8000"]
    healthcheck:
      <<: *check
      test: [CMD, curl, --fail, --silent, "http://localhost:8000/ready"]

  coordinator:
    <<: *part
    command: [coordinator]
    healthcheck: *alive

  generation:
    <<: *worker
    command: [worker, "${GENERATION_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]

  embedding:
    <<: *worker
    command: [worker, "${EMBEDDING_MODEL:-sentence-transformers/all-MiniLM-L6-v2}"]

  reward:
    <<: *worker
    command: [worker, "${REWARD_MODEL:-cross-encoder/ms-marco-MiniLM-L6-v2}"]

volumes:
  database:
  queues:
  models:
