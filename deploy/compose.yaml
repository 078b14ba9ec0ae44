# A cluster to try on one machine. From this directory:
#
#   docker compose up --build --detach
#   docker compose run --rm client generate s3://lake/demo --history 100K --days 7
#   docker compose run --rm client run /pipelines/clickstream.yaml
name: cupel

x-cupel: &cupel
  image: cupel
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: [/tmp]
  # The first process to start makes the certificates here, and the others read them.
  volumes: ["certificates:/var/lib/cupel"]

# Fit only for a trial: the S3 server's port is not published.
x-keys: &keys
  AWS_ACCESS_KEY_ID: cupel
  AWS_SECRET_ACCESS_KEY: only-for-a-trial

x-server-environment: &server-environment
  <<: *keys
  # Staged rows belong on a disk, and /tmp is in memory.
  TMPDIR: /var/lib/cupel
  CUPEL_CACHE_DIR: /var/lib/cupel/cache
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_ALLOW_HTTP: "true"
  AWS_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  CUPEL_TLS_DIR: /var/lib/cupel/tls

services:
  s3:
    image: chrislusf/seaweedfs:4.18
    entrypoint: [weed]
    command:
      - server
      - -dir=/data
      # Only the S3 port asks for keys, so the others stay inside the container.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=256
      - -volume.max=100
    environment: *keys
    volumes: ["lake:/data"]
    healthcheck:
      # Healthy means that the bucket exists, so the check makes it.
      test:
        - CMD-SHELL
        - printf 's3.bucket.create -name lake\ns3.bucket.list\n' | weed shell -master 127.0.0.1:9333 | grep -q 'lake.*size'
      start_period: 1m
      start_interval: 2s
      interval: 1h

  scheduler:
    <<: *cupel
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [scheduler, "--listen=0.0.0.0:50050", "--http=0.0.0.0:8080", "--root=s3://lake"]
    environment: *server-environment
    ports: ["127.0.0.1:8080:8080"]
    restart: unless-stopped
    depends_on:
      s3: {condition: service_healthy}

  executor:
    <<: *cupel
    command: [executor, "--scheduler=scheduler:50050", --cores=2, --memory=1400MiB]
    environment: *server-environment
    restart: unless-stopped
    stop_grace_period: 5m
    depends_on: [scheduler]
    deploy:
      replicas: 2
      resources:
        limits: {memory: 2G}

  client:
    <<: *cupel
    profiles: [client]
    environment:
      CUPEL_CLUSTER: scheduler:50050
      CUPEL_TLS_DIR: /var/lib/cupel/tls
      WORKLOAD: s3://lake/demo
    volumes:
      - certificates:/var/lib/cupel
      - ./clickstream.yaml:/pipelines/clickstream.yaml:ro
    depends_on: [scheduler]

volumes:
  certificates:
  lake:
