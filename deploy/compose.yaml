# Three replicas, the nightly run, MLflow and Valkey. docs/deployment.md says how to start it.
name: ulter

x-pipeline: &pipeline
  build: { context: .., dockerfile: deploy/Dockerfile, target: pipeline }
  init: true
  restart: unless-stopped

x-shared: &shared
  ULTER_STREAM: redis://:${VALKEY_PASSWORD:?Set it to a secret of letters and digits}@valkey:6379
  MLFLOW_TRACKING_URI: http://mlflow:5000

services:
  service:
    build: { context: .., dockerfile: deploy/Dockerfile, target: service }
    command: [ulter, serve, --record, --host, 0.0.0.0, --port, "5001"]
    environment:
      <<: *shared
      ULTER_SALT: ${ULTER_SALT:?Set it to a secret, and keep it}
      ULTER_TOKEN: ${ULTER_TOKEN:?Set it to the secret that callers send}
    # A replica only reads these two. Whatever it writes may be lost with it.
    volumes:
      - ${ULTER_WORKSPACE:?Set it to the absolute path of a workspace}/ulter.toml:/workspace/ulter.toml:ro
      - ${ULTER_WORKSPACE}/data/features:/workspace/data/features:ro
    ports: ["127.0.0.1:5001-5003:5001"]
    deploy: { replicas: 3 }
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:5001/ready')"]
      interval: 10s
      start_period: 5m
    # So that Valkey stops last, and takes the events that the replicas send as they stop.
    depends_on: [valkey, mlflow]
    init: true
    restart: unless-stopped
    stop_grace_period: 20s

  schedule:
    <<: *pipeline
    command: [ulter, schedule, --cron, "0 3 * * *"]
    environment: *shared
    user: ${ULTER_USER:-1000:1000} # the workspace's owner
    volumes: ["${ULTER_WORKSPACE}:/workspace"]
    depends_on: [valkey, mlflow]

  mlflow:
    <<: *pipeline
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --port=5000
      - --allowed-hosts=mlflow:5000,localhost:5000,127.0.0.1:5000
      - --backend-store-uri=sqlite:///mlflow.db
      - --artifacts-destination=artifacts
      - --workers=1
    environment:
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_MODEL_CATALOG_URI: ""
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    volumes: ["mlflow:/workspace"]
    ports: ["127.0.0.1:5000:5000"]

  valkey:
    image: valkey/valkey:9
    command:
      [
        valkey-server,
        --bind, 0.0.0.0,
        --port, "6379",
        --requirepass, "${VALKEY_PASSWORD}",
        --appendonly, "yes",
        --save, "",
        --maxmemory-policy, noeviction,
      ]
    volumes: ["valkey:/data"]
    restart: unless-stopped

volumes:
  mlflow:
  valkey:
