# Alerts on `cachelens agent`, scraped as the job "cachelens". The thresholds are starting points of our own.
groups:
  - name: cachelens
    rules:
      - record: route:cachelens_request_cpu_seconds:mean30m
        expr: |
          sum by (job, route) (rate(cachelens_request_cpu_seconds_sum[30m]) - rate(cachelens_request_probe_seconds_total[30m]))
            / sum by (job, route) (rate(cachelens_request_cpu_seconds_count[30m]))

      - alert: CachelensRequestCostRose
        expr: route:cachelens_request_cpu_seconds:mean30m > 1.25 * route:cachelens_request_cpu_seconds:mean30m offset 1d
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.route }} takes over 25% more CPU time than a day ago. Run `cachelens fleet compare --by build`."

      # These two need --miss-curve. Each fires only once the whole interval is past its threshold.
      - alert: CachelensWorkingSetGrew
        expr: |
          cachelens_working_set_bytes{estimate="low"}
            > ignoring (estimate) cachelens_working_set_bytes{estimate="high"} offset 1d
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "The proxy on {{ $labels.instance }} reuses more data than a day ago. `cachelens report` on its recordings names the data."

      - alert: CachelensOutgrowsGeneration
        expr: cachelens_projected_cost_ratio{estimate="low"} > 1.25
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "The proxy on {{ $labels.instance }} is projected to cost over 25% more on {{ $labels.onto }}."

      - alert: CachelensAgentDown
        expr: up{job="cachelens"} == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer. Read `journalctl -u cachelens`."

      - alert: CachelensNoTarget
        expr: cachelens_target_processes == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The agent on {{ $labels.instance }} finds no proxy. Check its --name or --pod."

      # An idle proxy uses so little that any cost is a large share of it.
      - alert: CachelensOverBudget
        expr: |
          rate(cachelens_overhead_seconds_total[15m]) / rate(cachelens_target_cpu_seconds_total[15m]) > 2 * cachelens_budget_ratio
            and rate(cachelens_target_cpu_seconds_total[15m]) > 0.5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The agent on {{ $labels.instance }} costs over twice its budget. Take out any -F, -c or -e."

      # The check begins afresh with each recording, and needs some requests before it can fail.
      - alert: CachelensUnreliable
        expr: avg_over_time(cachelens_accounting_discrepancies[15m]) > 0.5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The figures by route on {{ $labels.instance }} are unreliable. `cachelens report` on its recordings says why."

      - alert: CachelensLosingData
        expr: rate(cachelens_losses_total{kind=~"ring-full|request-table-full|process-table-full|process-not-probed|route-unreadable"}[15m]) > 0
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "The agent on {{ $labels.instance }} keeps losing data: {{ $labels.kind }}."

      - alert: CachelensNotSending
        expr: increase(cachelens_push_failures_total[15m]) > 0 and cachelens_unsent_recordings > 3
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Recordings on {{ $labels.instance }} are waiting to be sent. The agent's log has the reason."

      - alert: CachelensDroppedRecordings
        expr: increase(cachelens_dropped_recordings_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The agent on {{ $labels.instance }} removed recordings that it had not sent. Raise --max-disk."
