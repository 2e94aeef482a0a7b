# The rules of templates/alerts.yaml, which fills in each <value> from `alerts`.
# A count from before a pod's first scrape shows no increase, so for a young process any count fires.

ReachLongSession:
  expr: |
    increase(reach_long_sessions_total{over="<sessionCalls>"}[10m]) > 0
    or (
      reach_long_sessions_total{over="<sessionCalls>"} > 0
      and ignoring (over) time() - process_start_time_seconds < 600
    )
  labels: {severity: warning}
  annotations:
    summary: A session in {{ $labels.namespace }}/{{ $labels.pod }} made more than <sessionCalls> tool calls.
    description: The agent may be in a loop. Read the session's timeline in the console, and cap it with budget's stop_at.

# A call may be seen at both stages, so the busier one counts. A namespace that was idle has a usual rate of 0,
# and one that is under an hour old has none.
ReachCallSurge:
  expr: |
    max by (namespace) (sum by (namespace, stage) (rate(reach_checked_calls_total[5m]))) * 60 > <surgeCallsPerMinute>
    > <surgeFactor> * 60 * (
      max by (namespace) (sum by (namespace, stage) (rate(reach_checked_calls_total[1h] offset 10m)))
      or 0 * count by (namespace) (reach_store_up)
    )
    and count by (namespace) (reach_store_up offset 1h)
  for: 2m
  labels: {severity: warning}
  annotations:
    summary: Tool calls in {{ $labels.namespace }} are at more than <surgeFactor> times their usual rate.
    description: Find the tool on the dashboard. If users do not explain it, look for a loop, and set ratelimit or budget.

ReachInvalidCalls:
  expr: |
    sum by (namespace, tool, stage) (increase(reach_checked_calls_total{valid="false"}[30m]))
    / (sum by (namespace, tool, stage) (increase(reach_checked_calls_total[30m])) >= <invalidMinCalls>)
    > <invalidRate>
  for: 5m
  labels: {severity: warning}
  annotations:
    summary: Too many calls of {{ $labels.tool }} in {{ $labels.namespace }} are invalid.
    description: Run reach report for the reasons and reach lint on the policy, then rewrite the tool's description or schema.

ReachBreakerOpen:
  expr: max by (namespace, route, tool) (max_over_time(reach_breaker_open[5m])) > 0
  labels: {severity: critical}
  annotations:
    summary: The breaker of route {{ $labels.route }} in {{ $labels.namespace }} has opened.
    description: The service is failing or slow, so check it. The breaker closes by itself once a test call succeeds.

# Sidecars that share a store all count the same writes.
ReachUnknownWrite:
  expr: max by (namespace) (reach_unknown_writes) > 0
  for: 2m
  labels: {severity: critical}
  annotations:
    summary: A write seen from {{ $labels.namespace }} may or may not have taken effect.
    description: Find it in the console, check in the service whether it happened, and settle it. Until then its repeats are refused.

ReachPolicyRejected:
  expr: reach_policy_stale > 0
  labels: {severity: warning}
  annotations:
    summary: The sidecar in {{ $labels.namespace }}/{{ $labels.pod }} rejected its policy and runs an older one.
    description: Run reach check on the file for the line and the mend. A pod that starts now will fail.

ReachStoreDown:
  expr: reach_store_up == 0
  for: 1m
  labels: {severity: critical}
  annotations:
    summary: The sidecar in {{ $labels.namespace }}/{{ $labels.pod }} cannot use its store.
    description: Declared writes and confirmations are refused. Check that the store is running, reachable and not full.

ReachAuditLinesDropped:
  expr: |
    increase(reach_audit_lines_dropped[10m]) > 0
    or (reach_audit_lines_dropped > 0 and time() - process_start_time_seconds < 600)
  labels: {severity: critical}
  annotations:
    summary: The sidecar in {{ $labels.namespace }}/{{ $labels.pod }} has lost audit lines.
    description: Its audit sink is blocked or full, and declared writes are refused while it is. Check the disk and the log collector.
