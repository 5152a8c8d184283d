# Asks the watch of watch.yaml for its verdict. This was checked against Flagger's source, and has not run there.
# Change the release's name in both URLs together with the Deployment.
apiVersion: flagger.app/v1beta1
kind: Canary
metadata:
  name: llm
spec:
  targetRef: {apiVersion: apps/v1, kind: Deployment, name: llm}
  service: {port: 8080}
  analysis:
    interval: 30s
    threshold: 5
    # The canary stays at this weight until it has a verdict.
    stepWeights: [10]
    # A `rollout` webhook or a metric would count no verdict as a failed check. These two count nothing.
    webhooks:
      # Any answer but a 200 makes the promotion wait.
      - name: tailgate passed
        type: confirm-promotion
        url: http://tailgate-watch-r42.llm:9100/passed
      # Only a 200 rolls back.
      - name: tailgate failed
        type: rollback
        url: http://tailgate-watch-r42.llm:9100/failed
