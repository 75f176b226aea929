# This is for `promtool test rules`.
rule_files: [../../../../docs/alerts.yml]
tests:
  - name: a service loses a copy, and the leader changes meanwhile
    interval: 1m
    input_series:
      - { series: 'muster_job_allocs_wanted{namespace="default", job_name="api", instance="a"}', values: 2x13 stale }
      - { series: 'muster_job_allocs_healthy{namespace="default", job_name="api", instance="a"}', values: 2x10 1x2 stale }
      - { series: 'muster_job_allocs_wanted{namespace="default", job_name="api", instance="b"}', values: _x14 2x20 }
      - { series: 'muster_job_allocs_healthy{namespace="default", job_name="api", instance="b"}', values: _x14 1x5 2x15 }
      - { series: 'muster_job_allocs_wanted{namespace="default", job_name="nightly", instance="a"}', values: 1x30 }
    alert_rule_test:
      - { alertname: MusterJobLacksCopies, eval_time: 10m, exp_alerts: [] }
      - { alertname: ApiUnderTwoHealthy, eval_time: 10m, exp_alerts: [] }
      - alertname: MusterJobLacksCopies
        eval_time: 17m
        exp_alerts:
          - exp_labels: { namespace: default, job_name: api, severity: warning }
            exp_annotations:
              summary: "api has only 1 healthy allocs."
              cure: "Run `muster why JOB`."
      - alertname: ApiUnderTwoHealthy
        eval_time: 17m
        exp_alerts:
          - exp_labels: { namespace: default, job_name: api, severity: critical }
            exp_annotations:
              summary: "api has under 2 healthy allocs."
              cure: "Run `muster why api`."
      - { alertname: MusterJobLacksCopies, eval_time: 25m, exp_alerts: [] }
      - { alertname: ApiUnderTwoHealthy, eval_time: 25m, exp_alerts: [] }

  - name: a job restarts often, and another has only been counted by a new leader
    interval: 1m
    input_series:
      - { series: 'muster_job_restarts_total{namespace="default", job_name="web", instance="a"}', values: 0x10 1+1x20 }
      - { series: 'muster_job_restarts_total{namespace="default", job_name="old", instance="a"}', values: _x15 500x15 }
    alert_rule_test:
      - { alertname: MusterJobRestartsOften, eval_time: 12m, exp_alerts: [] }
      - alertname: MusterJobRestartsOften
        eval_time: 20m
        exp_alerts:
          - exp_labels: { namespace: default, job_name: web, severity: warning }
            exp_annotations:
              summary: "The tasks of web keep restarting."
              cure: "`muster events JOB` has the causes, and `muster logs JOB --since 15m` the output."

  - name: the backup has last succeeded an hour in
    interval: 1m
    input_series:
      - { series: 'muster_job_last_success_timestamp_seconds{namespace="default", job_name="backup", instance="a"}', values: 3600x1700 }
    alert_rule_test:
      - { alertname: BackupTooOld, eval_time: 26h59m, exp_alerts: [] }
      - alertname: BackupTooOld
        eval_time: 27h10m
        exp_alerts:
          - exp_labels: { namespace: default, job_name: backup, severity: critical }
            exp_annotations:
              summary: "There has been no successful backup for 26 hours."
              cure: "Run `muster runs backup`."

  - name: a problem lasts
    interval: 1m
    input_series:
      - { series: 'muster_problems{kind="disk", severity="warning", node="b", instance="a"}', values: 1x10 stale }
    alert_rule_test:
      - alertname: MusterProblem
        eval_time: 6m
        exp_alerts:
          - exp_labels: { kind: disk, node: b, severity: warning }
            exp_annotations:
              summary: "b has a problem: disk."
              cure: "Run `muster problems`."
      - { alertname: MusterProblem, eval_time: 13m, exp_alerts: [] }
