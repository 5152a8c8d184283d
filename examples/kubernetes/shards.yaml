# One replay from three pods. Set the image, the bucket and the target. Then give a start late enough for
# every pod to be scheduled and to read the trace:
#   kubectl set env --local -f shards.yaml -o yaml START_AT="$(date -u -d '+5 minutes' +%FT%TZ)" | kubectl create -f -
# The run is the folder s3://tailgate/runs/JOB_NAME/.
apiVersion: batch/v1
kind: Job
metadata:
  generateName: tailgate-shards-
spec:
  completionMode: Indexed
  # Both must equal the N of --shard: every shard runs at the same time.
  completions: 3
  parallelism: 3
  # A second try would start late and meet a warm cache. The other shards still finish.
  backoffLimitPerIndex: 0
  activeDeadlineSeconds: 14400
  template:
    metadata:
      labels:
        # A mesh's proxy would add its own latency and retries to what is measured.
        sidecar.istio.io/inject: "false"
      annotations:
        linkerd.io/inject: disabled
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    spec:
      restartPolicy: Never
      # An interrupted run is still stored, which takes an upload.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: replay
          image: tailgate:0.2.0
          args:
            - replay
            - s3://tailgate/peak.parquet
            - --target=http://llm-candidate:8000
            - --out=s3://tailgate/runs/$(JOB_NAME)/
            - --shard=auto/3
            # The same in every shard, so that they agree on prefixes; new for each Job, so that it starts cold.
            - --salt=$(JOB_NAME)
            - --start-at=$(START_AT)
          env:
            - name: START_AT
              value: ""
            - name: JOB_NAME
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
            - name: TAILGATE_API_KEY
              valueFrom:
                secretKeyRef: {name: tailgate-api-key, key: api-key, optional: true}
          envFrom:
            - secretRef: {name: tailgate-s3}
          # A client that is short of CPU sends late, and its run is not trusted.
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        # Large tables are kept here and not in memory, and so is a file on its way to S3.
        - {name: scratch, emptyDir: {}}
