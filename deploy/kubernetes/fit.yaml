# One fit on a dedicated cluster, which the Dask operator deletes when the job ends.
# If it fails, delete it and apply it again: it resumes from the checkpoint.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: fit
  namespace: daskstack
spec:
  cluster:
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
            dask.org/cluster-name: fit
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
  job:
    spec:
      <<: *pod
      # OnFailure would retry invalid arguments indefinitely, while the workers keep running.
      restartPolicy: Never
      containers:
        - name: job
          <<: *container
          args:
            - daskstack
            - fit
            - $(ROOT)/train
            - --target=$(TARGET)
            - --out=$(ROOT)/model
            - --checkpoint=$(ROOT)/checkpoint
            - --overwrite
          env:
            - {name: ROOT, value: "s3://YOUR_BUCKET/daskstack"}
            - {name: TARGET, value: target}
            # This pod starts with the scheduler's, which may still be waiting for a node.
            - {name: DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT, value: 600s}
          envFrom:
            - secretRef: {name: object-store, optional: true}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
