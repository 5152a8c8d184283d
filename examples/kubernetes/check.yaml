# Gates an upgrade: the Job succeeds only on a pass. Set the image, the bucket and the two servers, then:
#   kubectl create -f check.yaml
# The runs and the reports go to s3://tailgate/checks/JOB_NAME/.
apiVersion: batch/v1
kind: Job
metadata:
  generateName: tailgate-check-
spec:
  # A retry would load the servers again, and could turn a regression into a pass.
  backoffLimit: 0
  activeDeadlineSeconds: 28800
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
        - name: check
          image: tailgate:0.2.0
          args:
            - check
            - s3://tailgate/peak.parquet
            - --baseline=http://llm-baseline:8000
            - --candidate=http://llm-candidate:8000
            - --out=s3://tailgate/checks/$(JOB_NAME)/
          env:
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
