groups:
  - name: packtrain
    rules:
      # A run's gauges vanish with its driver or its head, so these two look at the last six hours. Each state's
      # timestamp tells which came last. A new start of the run ends either alert.
      - alert: PacktrainVanished
        expr: |
          max by (run) (max_over_time(ray_packtrain_state_timestamp_seconds{state=~"running|waiting"}[6h]))
          unless on (run) count_over_time(ray_packtrain_state_timestamp_seconds{state=~"running|waiting"}[2m])
          unless on (run) (
            max by (run) (max_over_time(ray_packtrain_state_timestamp_seconds{state=~"finished|stopped|failed"}[6h]))
            >= max by (run) (max_over_time(ray_packtrain_state_timestamp_seconds[6h]))
          )
        for: 5m  # time for a restart
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has vanished without ending"
          description: "Its driver or its head was lost, and nothing has started it again. The same command continues it."
      - alert: PacktrainFailed
        expr: |
          max by (run) (max_over_time(ray_packtrain_state_timestamp_seconds{state="failed"}[6h]))
          >= max by (run) (max_over_time(ray_packtrain_state_timestamp_seconds[6h]))
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has failed"
          description: "`packtrain status` on that folder shows the error."
      - alert: PacktrainStalled
        # Ten minutes, or ten iterations if those are longer. A very slow start counts, and so does the
        # time after a wait for devices, from ten minutes on.
        expr: |
          ray_packtrain_seconds_since_iteration > 600
          unless on (run) ray_packtrain_seconds_since_iteration < 10 * ray_packtrain_iteration_ms / 1000
          unless on (run) max_over_time(ray_packtrain_state{state="waiting"}[10m]) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has finished no iteration for {{ $value | humanizeDuration }}"
          description: "`packtrain status` on that folder shows its last events."
      - alert: PacktrainStraggler
        expr: ray_packtrain_rank_straggling == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.run }}, on node {{ $labels.node }}, holds the others back"
          description: "`packtrain doctor` compares the nodes. Drain the slow one, and an elastic run goes on without it."
      - alert: PacktrainNonFiniteLoss
        # NaN is the one value that differs from itself. The count catches iterations between two scrapes.
        expr: ray_packtrain_loss != ray_packtrain_loss or on (run) delta(ray_packtrain_nan_iterations[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The loss of {{ $labels.run }} was not finite"
          description: "Such iterations are skipped. If they go on, lower optim.lr or use bf16."
