groups:
  - name: packtrain
    rules:
      - alert: PacktrainStalled
        # Ten minutes, or ten iterations if those are longer. Waiting for nodes counts; so does a very slow start.
        expr: |
          ray_packtrain_seconds_since_iteration > 600
          unless on (run) ray_packtrain_seconds_since_iteration < 10 * ray_packtrain_iteration_ms / 1000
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
