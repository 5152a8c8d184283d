# Save as .github/workflows/tail-latency.yml. The runner needs tailgate, gh and a route to both servers.
#
# A pull request gets the verdict as a comment, and two checks:
#   no-regression   fails if the candidate is worse, or if the command is wrong;
#   conclusive      fails if the runs could not tell. That says nothing against the change, so run it again.
# Make both required to merge only what has passed.
name: tail latency
on: pull_request

permissions:
  contents: read
  pull-requests: write

jobs:
  no-regression:
    # Two checks at once would measure each other. Set TAILGATE_RUNNER to a label that exactly one
    # self-hosted runner has: it takes one job at a time, and the others wait.
    # If several runners must share the label, add `concurrency: {group: tail-latency, queue: max}`.
    # Without `queue: max`, a third pull request would cancel the second one's waiting check.
    runs-on: ${{ vars.TAILGATE_RUNNER }}
    timeout-minutes: 120
    outputs:
      exit_code: ${{ steps.check.outputs.exit_code }}
    steps:
      - uses: actions/checkout@v7
      - name: Replay on both servers
        id: check
        env:
          TAILGATE_API_KEY: ${{ secrets.LLM_API_KEY }}
          BASELINE_URL: ${{ vars.BASELINE_URL }}
          CANDIDATE_URL: ${{ vars.CANDIDATE_URL }}
        run: |
          code=0
          tailgate check peak.parquet --config criteria.toml --out check \
            --baseline "$BASELINE_URL" --candidate "$CANDIDATE_URL" || code=$?
          echo "exit_code=$code" >>"$GITHUB_OUTPUT"
          [ "$code" = 0 ] || [ "$code" = 3 ]
      - name: Post the verdict
        if: ${{ !cancelled() }}
        env:
          GH_TOKEN: ${{ github.token }}
          PULL_REQUEST: ${{ github.event.pull_request.html_url }}
        run: |
          cp check/report.md verdict.md ||
            printf '## tailgate: NO VERDICT\n\nThe check did not finish. Its log says why.\n' >verdict.md
          cat verdict.md >>"$GITHUB_STEP_SUMMARY"
          gh pr comment "$PULL_REQUEST" --body-file verdict.md --edit-last --create-if-none
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: tail-latency
          path: check

  conclusive:
    needs: no-regression
    if: ${{ !cancelled() }}
    runs-on: self-hosted
    steps:
      - name: Tell no verdict from a regression
        env:
          EXIT_CODE: ${{ needs.no-regression.outputs.exit_code }}
        run: |
          if [ "$EXIT_CODE" != 0 ] && [ "$EXIT_CODE" != 1 ]; then
            echo "::error title=No verdict::This is not a regression. The comment on the pull request says what to do."
            exit 1
          fi
