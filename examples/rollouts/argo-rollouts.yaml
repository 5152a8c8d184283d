# Asks the watch of watch.yaml for its verdict. This was checked against Argo Rollouts' source, and has not run there.
#
# In the Rollout's canary steps:
#   - setWeight: 10
#   - analysis:
#       templates: [{templateName: tailgate}]
#       args: [{name: release, value: r42}]
#
# A `job` provider would not do, since it takes every exit code but 0 for a failure.
apiVersion: argoproj.io/v1alpha1
kind: AnalysisTemplate
metadata:
  name: tailgate
spec:
  args:
    - name: release
  metrics:
    - name: verdict
      provider:
        web:
          # The controller runs in another namespace, so the name needs the watch's own.
          url: "http://tailgate-watch-{{args.release}}.llm:9100/state"
          jsonPath: "{$.verdict}"
      # With both conditions, an answer that meets neither is inconclusive.
      successCondition: result == "pass"
      failureCondition: result == "fail"
      # One pass or one failure ends the analysis. Without `failureLimit`'s 0, running out of measurements would fail it.
      consecutiveSuccessLimit: 1
      failureLimit: 0
      # After these measurements without either, the analysis is inconclusive, which pauses the roll-out.
      interval: 30s
      count: 250
      inconclusiveLimit: 250
      # Errors would abort the roll-out, and a watch that cannot be reached is no failure of the canary's.
      consecutiveErrorLimit: 250
