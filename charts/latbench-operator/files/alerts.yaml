# last_over_time keeps an alert from resolving and firing again while the operator restarts.
groups:
  - name: latbench
    rules:
      - alert: LatbenchRegressed
        expr: max by (namespace, schedule) (last_over_time(latbench_schedule_regressed[5m])) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.schedule }} found a regression"
          description: "`kubectl describe lbs {{ $labels.schedule }} -n {{ $labels.namespace }}` says what got slower, what changed, and how to accept it."
      - alert: LatbenchObjectivesMissed
        expr: >-
          max by (namespace, schedule, reason)
          (last_over_time(latbench_schedule_last_run_info{phase="Failed", reason!="Regressed"}[5m]))
        labels: {severity: warning}
        annotations:
          summary: "The last run of {{ $labels.namespace }}/{{ $labels.schedule }} failed: {{ $labels.reason }}"
          description: "`kubectl describe lbs {{ $labels.schedule }} -n {{ $labels.namespace }}` gives the cause."
      - alert: LatbenchRunOverdue
        expr: >-
          time() - max by (namespace, schedule) (last_over_time(latbench_schedule_due_timestamp_seconds[5m]))
          > OVERDUE_HOURS * 3600
          unless on (namespace, schedule) last_over_time(latbench_schedule_suspended[5m]) == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.schedule }} has no valid run {{ $value | humanizeDuration }} after its slot"
          description: "The run was missed, is stuck, or could not measure. See `kubectl describe lbs {{ $labels.schedule }} -n {{ $labels.namespace }}`."
      - alert: LatbenchScheduleStalled
        expr: max by (namespace, schedule) (last_over_time(latbench_schedule_stalled[5m])) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.schedule }} cannot start runs"
          description: "`kubectl describe lbs {{ $labels.schedule }} -n {{ $labels.namespace }}` gives the cause."
      - alert: LatbenchNoticesFailing
        expr: max by (namespace, channel) (last_over_time(latbench_notices_failing[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "latbench cannot post to channel {{ $labels.channel }}"
          description: "`kubectl get events -A --field-selector reason=NoticeFailed` gives the cause. The notices are kept until they are posted."
      - alert: LatbenchOperatorAbsent
        expr: absent(latbench_operator_info)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The latbench operator is down or not scraped
          description: No run starts without it, and the other latbench alerts cannot fire.
