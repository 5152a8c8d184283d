# Save as .github/workflows/tail-latency.yml. The runner needs tailgate and a route to both servers.
name: tail latency
on: pull_request

# Two checks at once would measure each other.
concurrency: tail-latency

jobs:
  check:
    runs-on: self-hosted
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      # Exit 1 (a regression) and exit 3 (no verdict) both fail the job.
      - name: Replay on both servers
        env:
          TAILGATE_API_KEY: ${{ secrets.LLM_API_KEY }}
          BASELINE_URL: ${{ vars.BASELINE_URL }}
          CANDIDATE_URL: ${{ vars.CANDIDATE_URL }}
        run: >
          tailgate check peak.parquet --config criteria.toml --out check
          --baseline "$BASELINE_URL" --candidate "$CANDIDATE_URL"
      - name: Show the verdict
        if: always() && hashFiles('check/report.md') != ''
        run: cat check/report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: tail-latency
          path: check
