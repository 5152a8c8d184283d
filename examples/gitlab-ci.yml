# Add to .gitlab-ci.yml. The runner needs tailgate, curl and a route to both servers. Set BASELINE_URL and
# CANDIDATE_URL as CI/CD variables, with a masked TAILGATE_API_KEY and a masked COMMENT_TOKEN that has the api scope.
tail-latency:
  # Two checks at once would measure each other.
  resource_group: tail-latency
  timeout: 2h
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  script:
    - >
      tailgate check peak.parquet --config criteria.toml --out check
      --baseline "$BASELINE_URL" --candidate "$CANDIDATE_URL" || exit $?
  # A regression turns the job red. No verdict turns it orange, and lets the merge request through; remove these two
  # lines to merge only what has passed.
  allow_failure:
    exit_codes: 3
  after_script:
    - |
      cp check/report.md verdict.md ||
        printf '## tailgate: NO VERDICT\n\nThe check did not finish. Its log says why.\n' >verdict.md
      curl --fail --silent --show-error --header "PRIVATE-TOKEN: $COMMENT_TOKEN" --data-urlencode body@verdict.md \
        "$CI_API_V4_URL/projects/$CI_MERGE_REQUEST_PROJECT_ID/merge_requests/$CI_MERGE_REQUEST_IID/notes"
  artifacts:
    when: always
    paths: [check/]
    reports:
      junit: check/junit.xml
