# The whole study of the verdict is too slow for each change, and a few trials cannot guard a rate of 2%.
name: study
on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  study:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: cargo test --locked --release --lib whole_study -- --ignored --nocapture
