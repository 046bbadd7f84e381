# Scores yesterday's rows every night, from S3 to S3. The pod starts its own workers on
# loopback, so this needs no operator. A retry scores only the parts that are missing.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: nightly-scoring
  namespace: daskstack
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  # Together these end every attempt before midnight, when "yesterday" would change.
  startingDeadlineSeconds: 36000
  jobTemplate:
    spec:
      activeDeadlineSeconds: 36000
      backoffLimit: 3
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: daskstack
          securityContext:
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          volumes:
            - {name: scratch, emptyDir: {}}
          containers:
            - name: score
              image: daskstack:0.1.0
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: scratch, mountPath: /tmp}
              args:
                - sh
                - -euc
                - |
                  day=${DAY:-$(date -u -d yesterday +%F)}
                  exec daskstack predict "$ROOT/model" "$ROOT/incoming/$day" \
                    --out "$ROOT/scores/$day" --keep "$KEY" \
                    --workers 2 --memory-limit 3GiB --json
              env:
                - {name: ROOT, value: "s3://YOUR_BUCKET/daskstack"}
                - {name: KEY, value: id}
              envFrom:
                - secretRef: {name: object-store, optional: true}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
