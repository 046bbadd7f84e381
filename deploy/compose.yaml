# A scheduler, two workers, and a job that fits a stack to $DATA/train and saves $DATA/model:
#   export DATA=/path/to/data TARGET=price RUN_AS="$(id -u):$(id -g)"
#   docker compose -f deploy/compose.yaml build
#   docker compose -f deploy/compose.yaml run --rm job
name: daskstack

x-container: &container
  image: daskstack:0.1.0
  pull_policy: never
  init: true
  user: ${RUN_AS:-10001}
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# Workers read and write the files themselves, so they need the job's paths.
x-with-data: &with-data
  <<: *container
  working_dir: /data
  volumes:
    - type: bind
      source: ${DATA:-./data}
      target: /data
      bind:
        create_host_path: false
  environment:
    DASK_SCHEDULER_ADDRESS: tcp://scheduler:8786

services:
  scheduler:
    <<: *container
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [dask, scheduler, --preload, daskstack.cluster.dashboard]
    # The dashboard, on loopback only. Never publish port 8786: it allows code execution.
    ports: ["127.0.0.1:8787:8787"]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8787/health")
      interval: 5s
      start_period: 60s

  worker:
    <<: *with-data
    command: [dask, worker, --nthreads, "2", --memory-limit, 4GiB]
    depends_on:
      scheduler:
        condition: service_healthy
    deploy:
      replicas: 2
      resources:
        limits:
          memory: 4608M

  job:
    <<: *with-data
    profiles: [job]
    command:
      - daskstack
      - fit
      - train
      - --target=${TARGET:-target}
      - --out=model
      - --checkpoint=checkpoint
      - --overwrite
    depends_on: [worker]
