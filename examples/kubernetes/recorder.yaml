# The recorder as its own tier: clients call http://tailgate-recorder:8080 in place of http://llm:8000.
# Set the image, the upstream and the bucket. docs/deploying.md shows how to create the two Secrets.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tailgate-recorder
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: tailgate-recorder}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tailgate-recorder
        # A mesh's proxy would add a hop to every time that is recorded.
        sidecar.istio.io/inject: "false"
      annotations:
        linkerd.io/inject: disabled
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      # preStop + --drain-timeout + --upload-timeout, and some to spare.
      terminationGracePeriodSeconds: 170
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: recorder
          image: tailgate:0.2.0
          args:
            - record
            - --listen=0.0.0.0:8080
            # The kubelet must reach it. It has no authentication, so the Service leaves it out.
            - --admin=0.0.0.0:9090
            - --upstream=http://llm:8000
            - --out=s3://tailgate/traces
            - --spool=/var/spool/tailgate
            - --hash-key-file=/etc/tailgate/hash-key
            - --rotate-every=5m
            - --inspection-memory=512MiB
            - --drain-timeout=120s
            - --upload-timeout=30s
            - --fail-open
            - --log-format=json
          envFrom:
            - secretRef: {name: tailgate-s3}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 9090}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          lifecycle:
            # SIGTERM closes the listener, and nodes take a moment to stop routing to a pod.
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: spool, mountPath: /var/spool/tailgate}
            - {name: hash-key, mountPath: /etc/tailgate, readOnly: true}
      volumes:
        # It outlives a crash of the container, but not the pod. A sizeLimit would evict the pod, and
        # its traffic, during a long outage of the store.
        - name: spool
          emptyDir: {}
        - name: hash-key
          secret: {secretName: tailgate-hash-key, defaultMode: 0440}
---
apiVersion: v1
kind: Service
metadata:
  name: tailgate-recorder
spec:
  selector: {app.kubernetes.io/name: tailgate-recorder}
  ports:
    - {name: http, port: 8080, targetPort: http}
