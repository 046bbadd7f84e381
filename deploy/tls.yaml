# Dask's configuration for mutual TLS. Put it in /etc/dask/ or ~/.config/dask/ wherever a
# scheduler, a worker or a client runs. Each machine needs only the key of its own role.
distributed:
  comm:
    default-scheme: tls
    require-encryption: true
    tls:
      ca-file: /etc/dask-tls/ca.pem
      scheduler:
        cert: /etc/dask-tls/scheduler.pem
        key: /etc/dask-tls/scheduler.key
      worker:
        cert: /etc/dask-tls/worker.pem
        key: /etc/dask-tls/worker.key
      client:
        cert: /etc/dask-tls/client.pem
        key: /etc/dask-tls/client.key
