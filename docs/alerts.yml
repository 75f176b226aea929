# Prometheus alert rules for Muster. They expect the scrape job to be named muster.
# Only the leader reports on the whole cluster, so those rules take the max over
# the nodes, and an election does not start their clocks again.
groups:
  - name: muster
    rules:
      - alert: MusterNoLeader
        expr: max(muster_is_leader) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The cluster has no leader. Tasks run on, but nothing is placed or launched.
          cure: Bring more than half of the voters up.

      - alert: MusterScrapeFails
        expr: up{job="muster"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} gives no metrics."
          cure: See that its agent runs, and that the token of the scrape has not expired.

      - alert: MusterMemberDead
        expr: max(muster_etcd_dead_members) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The etcd of {{ $value }} members does not answer."
          cure: Run `muster cluster status`.

      - alert: MusterQuorumAtRisk
        expr: max(muster_etcd_failure_tolerance) == 0 and max(muster_etcd_members) >= 3
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: One more failure would cost the quorum.
          cure: Bring the dead voters back, or join more members.

      - alert: MusterDatabaseNearlyFull
        expr: muster_etcd_in_use_bytes / muster_etcd_quota_bytes > 0.8
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The database on {{ $labels.instance }} holds {{ $value | humanizePercentage }} of its quota."
          cure: Purge jobs, lower keep_versions or keep_runs, or raise --quota.

      - alert: MusterNodesSilent
        expr: sum(max by (state) (muster_nodes{state!="ready"})) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} nodes are out of touch."
          cure: Run `muster node list`.

      - alert: MusterWorkWaits
        expr: max by (reason) (muster_waiting_slots) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} slots wait, because of {{ $labels.reason }}."
          cure: Run `muster status`, and then `muster why JOB`.

      - alert: MusterMemoryNearlyReserved
        expr: max(muster_memory_reserved_bytes / muster_memory_capacity_bytes) > 0.9
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Jobs hold {{ $value | humanizePercentage }} of the cluster's memory."
          cure: Add nodes, or the work of one that fails will have nowhere to go.

      - alert: MusterCronMissed
        expr: sum(increase(muster_cron_missed_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Due times have passed with no run.
          cure: "`muster events` names the jobs, and `muster trigger JOB` runs one now."

      - alert: MusterCronLate
        expr: histogram_quantile(0.9, sum by (le) (rate(muster_cron_lateness_seconds_bucket[15m]))) > 15
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "A tenth of scheduled runs start over {{ $value | humanizeDuration }} late."
          cure: Look for work that waits for room, for runs that queue, and for elections.

      - alert: MusterRunsFail
        expr: sum(increase(muster_runs_ended_total{state=~"failed|lost"}[15m])) > 0
        labels: { severity: info }
        annotations:
          summary: Batch runs have failed or been lost.
          cure: "`muster events` names the jobs and the causes."

      - alert: MusterCommitsSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(muster_commit_duration_seconds_bucket[5m]))) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The slowest commits take {{ $value | humanizeDuration }}."
          cure: Check the voters' disks, with etcd_disk_wal_fsync_duration_seconds, and the network between them.

      - alert: MusterDeliverySlow
        expr: histogram_quantile(0.99, sum by (le) (rate(muster_delivery_lag_seconds_bucket[5m]))) > 2.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Some nodes take {{ $value | humanizeDuration }} to acknowledge their work."
          cure: Check the load and the disks of the leader and of the nodes.

  - name: muster-jobs
    rules:
      - alert: MusterProblem
        expr: max by (kind, severity, namespace, job_name, node) (muster_problems) > 0
        for: 5m
        annotations:
          summary: "{{ $labels.job_name }}{{ $labels.node }} has a problem: {{ $labels.kind }}."
          cure: Run `muster problems`.

      - alert: MusterJobLacksCopies
        expr: max by (namespace, job_name) (muster_job_allocs_healthy) < max by (namespace, job_name) (muster_job_allocs_wanted)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job_name }} has only {{ $value }} healthy allocs."
          cure: Run `muster why JOB`.

      - alert: MusterJobRestartsOften
        expr: sum by (namespace, job_name) (increase(muster_job_restarts_total[15m])) > 5
        labels: { severity: warning }
        annotations:
          summary: "The tasks of {{ $labels.job_name }} keep restarting."
          cure: "`muster events JOB` has the causes, and `muster logs JOB --since 15m` the output."

      # These two are about a job named api and one named backup. Copy them for your own.
      - alert: ApiUnderTwoHealthy
        expr: max by (namespace, job_name) (muster_job_allocs_healthy{job_name="api"}) < 2
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: api has under 2 healthy allocs.
          cure: Run `muster why api`.

      - alert: BackupTooOld
        expr: time() - max by (namespace, job_name) (muster_job_last_success_timestamp_seconds{job_name="backup"}) > 26 * 3600
        labels: { severity: critical }
        annotations:
          summary: There has been no successful backup for 26 hours.
          cure: Run `muster runs backup`.
