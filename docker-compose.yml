# A Greenplum test cluster: a coordinator, and two hosts of two segments with simulated GPUs.
# Start it with `make cluster`, which first generates the secrets.
name: madgpu

x-host: &host
  build:
    context: .
    dockerfile: docker/Dockerfile
  # Something has to reap the processes that Greenplum and madgpu detach.
  init: true
  shm_size: 1gb
  stop_grace_period: 1m

x-segment-host: &segment-host
  <<: *host
  command: [/start_gpdb.sh, "00:primary", "01:primary"]
  environment:
    GREENPLUM_DEPLOYMENT: segment
  secrets: [ssh_public_key]
  # The coordinator scans host keys only once, so sshd must be listening by then.
  healthcheck:
    test: [CMD, bash, -c, "test -d /data/01/primary && : </dev/tcp/127.0.0.1/22"]
    interval: 5s
    start_period: 2m

services:
  master:
    <<: *host
    hostname: master
    environment:
      GREENPLUM_DEPLOYMENT: master
      SIMULATED_GPUS_PER_HOST: "2"
    secrets: [password, ssh_key, ssh_public_key]
    # The image admits any address that knows the password, so the port stays on this machine.
    ports: ["127.0.0.1:${MADGPU_CLUSTER_PORT:-15432}:5432"]
    depends_on:
      segment1: {condition: service_healthy}
      segment2: {condition: service_healthy}
    healthcheck:
      test:
        - CMD
        - gosu
        - gpadmin
        - bash
        - -c
        - test -f /data/madgpu-ready && source ~/.bashrc && psql -d demo -c 'SELECT 1'
      interval: 10s
      start_period: 10m

  segment1:
    <<: *segment-host
    hostname: segment1

  segment2:
    <<: *segment-host
    hostname: segment2

secrets:
  password: {file: docker/secrets/password}
  ssh_key: {file: docker/secrets/ssh_key}
  ssh_public_key: {file: docker/secrets/ssh_key.pub}
