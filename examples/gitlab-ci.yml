# Add to .gitlab-ci.yml. The runner needs tailgate and a route to both servers.
# Set BASELINE_URL, CANDIDATE_URL and a masked TAILGATE_API_KEY as CI/CD variables.
tail-latency:
  # Two checks at once would measure each other.
  resource_group: tail-latency
  timeout: 2h
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  # Exit 1 (a regression) and exit 3 (no verdict) both fail the job.
  script:
    - >
      tailgate check peak.parquet --config criteria.toml --out check
      --baseline "$BASELINE_URL" --candidate "$CANDIDATE_URL"
  artifacts:
    when: always
    paths: [check/]
    reports:
      junit: check/junit.xml
