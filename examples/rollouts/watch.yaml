# Watches the canary of one release, here `r42`. Put the release's own name in its place, and apply this with each roll-out.
# Each pod's recorder writes to s3://tailgate/traces/ with --rotate-every=30s, and with a --replica that starts with its release.
# This has not run in a cluster.
apiVersion: batch/v1
kind: Job
metadata:
  name: tailgate-watch-r42
spec:
  # A retry would be a second chance of a wrong answer.
  backoffLimit: 0
  template:
    metadata:
      labels: {app: tailgate-watch-r42}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: watch
          image: tailgate:0.2.0
          args:
            - watch
            - --baseline=s3://tailgate/traces/
            - --candidate=s3://tailgate/traces/
            - --baseline-where=replica=r41-*
            - --candidate-where=replica=r42-*
            # This is longer than a pod's warm-up and the gateway's timeout.
            - --at-least=15m
            - --for=2h
            - --listen=:9100
            # The controller polls, so the verdict must outlast the watch.
            - --linger=24h
          envFrom:
            - secretRef: {name: tailgate-s3}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: scratch, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: tailgate-watch-r42
spec:
  selector: {app: tailgate-watch-r42}
  ports:
    - {name: http, port: 9100}
