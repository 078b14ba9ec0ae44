# Each rule groups by namespace and job, so one copy serves every cluster that a Prometheus scrapes, and an alert
# outlives the scheduler's pod.
groups:
  - name: cupel-cluster
    rules:
      # A deleted pod leaves no `up` series to be 0, so this looks for a metric that has stopped coming.
      - alert: CupelSchedulerDown
        expr: |
          group by (namespace, job) (last_over_time(cupel_executors[1d]))
          unless group by (namespace, job) (cupel_executors)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The scheduler is down, or can't be scraped.

      - alert: CupelNoExecutors
        expr: max by (namespace, job) (cupel_executors) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No executor is attached, so every job fails. Read the executors' logs.

      - alert: CupelTasksBacklogged
        expr: max by (namespace, job) (cupel_pending_tasks) > max by (namespace, job) (cupel_cores)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Pending tasks have outnumbered the cores for 30 minutes. Add executors.

      # One or two failures are what a retry is for.
      - alert: CupelJobsFailing
        expr: sum by (namespace, job) (increase(cupel_jobs_ended_total{state="failed"}[1h])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: Three or more jobs failed within an hour. See `cupel jobs list`.

  - name: cupel-pipelines
    rules:
      # A series of runs starts at 1, which increase() takes for no change. The `unless` catches that first run.
      - alert: CupelRunStopped
        expr: |
          group by (namespace, job, pipeline) (
            increase(cupel_runs_total{status="aborted"}[1h]) > 0
            or (cupel_runs_total{status="aborted"} > 0 unless cupel_runs_total offset 1h)
          )
        labels: {severity: critical}
        annotations:
          summary: A gate stopped a run of {{ $labels.pipeline }}. Its input is still unread.

      - alert: CupelRunCritical
        expr: |
          group by (namespace, job, pipeline) (
            increase(cupel_runs_total{status="committed", alert="critical"}[1h]) > 0
            or (cupel_runs_total{status="committed", alert="critical"} > 0 unless cupel_runs_total offset 1h)
          )
        labels: {severity: critical}
        annotations:
          summary: A run of {{ $labels.pipeline }} reached critical_rate, or met an unreadable file.

      - alert: CupelRunWarning
        expr: |
          group by (namespace, job, pipeline) (
            increase(cupel_runs_total{status="committed", alert="warning"}[1h]) > 0
            or (cupel_runs_total{status="committed", alert="warning"} > 0 unless cupel_runs_total offset 1h)
          )
        labels: {severity: warning}
        annotations:
          summary: A run of {{ $labels.pipeline }} reached warn_rate.

      # A new scheduler knows of no commit, so this looks back past its start. 26 hours suit a daily pipeline.
      - alert: CupelPipelineStale
        expr: |
          time() - max by (namespace, job, pipeline) (max_over_time(cupel_last_commit_timestamp_seconds[7d]))
          > 26 * 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} has committed nothing for 26 hours."

      - alert: CupelDeadLettersOverdue
        expr: max by (namespace, job, pipeline) (cupel_dlq_overdue_letters) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} has {{ $value }} dead letters past replay_sla_hours."
