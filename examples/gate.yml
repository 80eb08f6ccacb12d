# A GitHub Actions job that gates a build on one dedicated host.
# scripts/serve and scripts/load are yours: one starts a build and prints its pid, and the other loads it for 40 s.
name: rollout gate
on: pull_request
jobs:
  gate:
    runs-on: [self-hosted, gen13]
    steps:
      - uses: actions/checkout@v4
      - name: Record, in turns
        run: |
          mkdir -p runs/old runs/new
          run=0
          for build in old new new old old new new old; do
            pid=$(scripts/serve "$build")
            scripts/load &
            sleep 5
            sudo cachelens record -p "$pid" -d 30s --budget 10% -o "runs/$build/$((run += 1)).clens"
            wait
            kill "$pid"
          done
      - name: Compare
        run: >
          cachelens compare --baseline runs/old --candidate runs/new --policy policy.toml
          --junit gate.xml --html gate.html --markdown gate.md
      - if: always()
        run: cat gate.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with: { name: gate, path: "gate.*" }
