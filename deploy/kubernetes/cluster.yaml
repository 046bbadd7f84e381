# A long-running cluster, for the Dask operator. Clients in the namespace reach it at
# tcp://daskstack-scheduler:8786.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: daskstack
  namespace: daskstack
spec:
  scheduler:
    spec:
      <<: &pod
        serviceAccountName: daskstack
        securityContext:
          runAsNonRoot: true
          seccompProfile: {type: RuntimeDefault}
        volumes:
          - {name: scratch, emptyDir: {}}
      containers:
        - name: scheduler
          <<: &container
            image: daskstack:0.1.0
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: scratch, mountPath: /tmp}
          args: [dask, scheduler, --preload, daskstack.cluster.dashboard]
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: daskstack
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
  worker:
    replicas: 4
    spec:
      <<: *pod
      containers:
        - name: worker
          <<: *container
          # The operator sets DASK_WORKER_NAME and DASK_SCHEDULER_ADDRESS.
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "4",
                 --memory-limit, 15GiB]
          envFrom:
            - secretRef: {name: object-store, optional: true}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi}
