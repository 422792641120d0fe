# Example rules. Fit the times to your rounds, and `job` to your scrape configuration.
groups:
  - name: convoy-nodes
    rules:
      - alert: ConvoyNodeDown
        expr: up{job=~"convoy.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Runs go on when it is back."
      - alert: ConvoyDiskLow
        expr: convoy_disk_free_bytes < 5e9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has under 5 GB free. Delete runs that have ended."

  - name: convoy-director
    rules:
      - alert: ConvoySiteOffline
        expr: convoy_site_up == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }} is offline. Ask its operator to run convoy envoy check."
      - alert: ConvoyRunShortOfSites
        expr: convoy_run_short_of_sites == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Run {{ $labels.run }} cannot go on until sites return. See convoy status."
      - alert: ConvoyRunFailed
        expr: increase(convoy_runs_ended_total{status="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A run has failed. convoy runs lists it, and it can be resumed."

  - name: convoy-envoy
    rules:
      - alert: ConvoyEnvoyDisconnected
        expr: convoy_envoy_connected == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach its Director. Run convoy envoy check."
      - alert: ConvoyApprovalWaiting
        expr: convoy_envoy_deciding == 1
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "A run is waiting for this site. See convoy envoy pending."
      - alert: ConvoyCertificateExpiring
        expr: convoy_envoy_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} expires within 30 days."
