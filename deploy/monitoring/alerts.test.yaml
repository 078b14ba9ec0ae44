# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a scheduler that stays away fires, and one that is replaced does not
    interval: 1m
    input_series:
      - {series: 'cupel_executors{job="gone", pod="a"}', values: 2x9 stale}
      - {series: 'cupel_executors{job="replaced", pod="a"}', values: 2x9 stale}
      - {series: 'cupel_executors{job="replaced", pod="b"}', values: _x12 2x20}
    alert_rule_test:
      - {alertname: CupelSchedulerDown, eval_time: 14m}
      - alertname: CupelSchedulerDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: gone, severity: critical}
            exp_annotations: {summary: "The scheduler is down, or can't be scraped."}

  - name: executors may be away for a moment
    interval: 1m
    input_series:
      - {series: 'cupel_executors{job="empty"}', values: 2 0x10}
      - {series: 'cupel_executors{job="restarted"}', values: 2x3 0x3 1x3}
    alert_rule_test:
      - alertname: CupelNoExecutors
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: empty, severity: critical}
            exp_annotations: {summary: "No executor is attached, so every job fails. Read the executors' logs."}

  - name: a backlog has to last, and to outnumber the cores
    interval: 1m
    input_series:
      - {series: 'cupel_pending_tasks{job="small"}', values: 9x40}
      - {series: 'cupel_cores{job="small"}', values: 8x40}
      - {series: 'cupel_pending_tasks{job="large"}', values: 9x40}
      - {series: 'cupel_cores{job="large"}', values: 16x40}
    alert_rule_test:
      - {alertname: CupelTasksBacklogged, eval_time: 29m}
      - alertname: CupelTasksBacklogged
        eval_time: 31m
        exp_alerts:
          - exp_labels: {job: small, severity: warning}
            exp_annotations: {summary: Pending tasks have outnumbered the cores for 30 minutes. Add executors.}

  - name: the third failure fires, and other endings do not
    interval: 1m
    input_series:
      - {series: 'cupel_jobs_ended_total{state="failed"}', values: 0x59 2x9 3x80}
      - {series: 'cupel_jobs_ended_total{state="done"}', values: 0+1x150}
    alert_rule_test:
      - {alertname: CupelJobsFailing, eval_time: 65m}
      - alertname: CupelJobsFailing
        eval_time: 75m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Three or more jobs failed within an hour. See `cupel jobs list`.}
      - {alertname: CupelJobsFailing, eval_time: 140m}

  - name: the first run of a kind fires for an hour, as does a later one
    interval: 1m
    input_series:
      - {series: 'cupel_runs_total{pipeline="a", status="aborted", alert="critical"}', values: _x10 1x99 2x20}
      - {series: 'cupel_runs_total{pipeline="b", status="committed", alert="critical"}', values: _x10 1x99 2x20}
      - {series: 'cupel_runs_total{pipeline="c", status="committed", alert="warning"}', values: _x10 1x99 2x20}
      - {series: 'cupel_runs_total{pipeline="d", status="committed", alert="ok"}', values: 1+1x130}
      - {series: 'cupel_runs_total{pipeline="e", status="dry_run", alert="critical"}', values: 1+1x130}
    alert_rule_test:
      - alertname: CupelRunStopped
        eval_time: 11m
        exp_alerts: &stopped
          - exp_labels: {pipeline: a, severity: critical}
            exp_annotations: {summary: A gate stopped a run of a. Its input is still unread.}
      - alertname: CupelRunCritical
        eval_time: 11m
        exp_alerts: &critical
          - exp_labels: {pipeline: b, severity: critical}
            exp_annotations: {summary: "A run of b reached critical_rate, or met an unreadable file."}
      - alertname: CupelRunWarning
        eval_time: 11m
        exp_alerts: &warning
          - exp_labels: {pipeline: c, severity: warning}
            exp_annotations: {summary: A run of c reached warn_rate.}
      - {alertname: CupelRunStopped, eval_time: 90m}
      - {alertname: CupelRunCritical, eval_time: 90m}
      - {alertname: CupelRunWarning, eval_time: 90m}
      - {alertname: CupelRunStopped, eval_time: 120m, exp_alerts: *stopped}
      - {alertname: CupelRunCritical, eval_time: 120m, exp_alerts: *critical}
      - {alertname: CupelRunWarning, eval_time: 120m, exp_alerts: *warning}

  - name: a stale pipeline is remembered past its scheduler
    interval: 1h
    input_series:
      - {series: 'cupel_last_commit_timestamp_seconds{pipeline="stuck", pod="a"}', values: 60x2 stale}
      - {series: 'cupel_last_commit_timestamp_seconds{pipeline="daily", pod="a"}', values: 60x2 stale}
      - {series: 'cupel_last_commit_timestamp_seconds{pipeline="daily", pod="b"}', values: _x24 86400x4}
    alert_rule_test:
      - {alertname: CupelPipelineStale, eval_time: 25h}
      - alertname: CupelPipelineStale
        eval_time: 27h
        exp_alerts:
          - exp_labels: {pipeline: stuck, severity: warning}
            exp_annotations: {summary: stuck has committed nothing for 26 hours.}

  - name: overdue dead letters fire until they are settled
    interval: 1m
    input_series:
      - {series: 'cupel_dlq_overdue_letters{pipeline="orders"}', values: 0 12 0}
    alert_rule_test:
      - alertname: CupelDeadLettersOverdue
        eval_time: 1m
        exp_alerts:
          - exp_labels: {pipeline: orders, severity: warning}
            exp_annotations: {summary: orders has 12 dead letters past replay_sla_hours.}
      - {alertname: CupelDeadLettersOverdue, eval_time: 2m}
