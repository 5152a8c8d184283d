# The recorder inside the model server's pod. Copy the initContainer and the volumes into your own
# Deployment; the simulated server stands in for yours. To bypass, set the Service's targetPort to `direct`.
# Set the image and the bucket. docs/deploying.md shows how to create the two Secrets.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: llm}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: llm
        # A mesh's proxy would add a hop to every time that is recorded.
        sidecar.istio.io/inject: "false"
      annotations:
        linkerd.io/inject: disabled
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      # The server's preStop and 120 s for its own drain, then --drain-timeout and --upload-timeout.
      terminationGracePeriodSeconds: 170
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: recorder
          image: tailgate:0.2.0
          # This makes it a sidecar: it starts before the server, and gets SIGTERM once the server is gone.
          restartPolicy: Always
          args:
            - record
            - --listen=0.0.0.0:8080
            # The kubelet must reach it. It has no authentication, so the Service leaves it out.
            - --admin=0.0.0.0:9090
            - --upstream=http://127.0.0.1:8000
            - --out=s3://tailgate/traces
            - --spool=/var/spool/tailgate
            - --hash-key-file=/etc/tailgate/hash-key
            - --rotate-every=5m
            - --inspection-memory=256MiB
            - --drain-timeout=5s
            - --upload-timeout=30s
            - --fail-open
            - --log-format=json
          envFrom:
            - secretRef: {name: tailgate-s3}
          ports:
            - {name: recorded, containerPort: 8080}
            - {name: admin, containerPort: 9090}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: spool, mountPath: /var/spool/tailgate}
            - {name: hash-key, mountPath: /etc/tailgate, readOnly: true}
      containers:
        - name: server
          image: tailgate:0.2.0
          args: [sim, "--listen=0.0.0.0:8000"]
          ports:
            - {name: direct, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: direct}
          lifecycle:
            # Nodes take a moment to stop routing to a pod.
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        # It outlives a crash of the container, but not the pod. A sizeLimit would evict the pod, and
        # the server with it, during a long outage of the store.
        - name: spool
          emptyDir: {}
        - name: hash-key
          secret: {secretName: tailgate-hash-key, defaultMode: 0440}
---
apiVersion: v1
kind: Service
metadata:
  name: llm
spec:
  selector: {app.kubernetes.io/name: llm}
  ports:
    - {name: http, port: 8000, targetPort: recorded}
