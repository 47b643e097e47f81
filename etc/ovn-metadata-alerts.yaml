# Prometheus alert rules. They assume a scrape job named ovn-metadata.
groups:
  - name: ovn-metadata
    rules:
      - alert: MetadataAgentDown
        expr: up{job="ovn-metadata"} == 0 or ovn_metadata_proxy_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No guest on {{ $labels.instance }} gets its metadata."
          description: "See 'systemctl status ovn-metadata-agent' there."
      - alert: MetadataDatabaseAway
        expr: ovn_metadata_connection_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lost its {{ $labels.database }} database."
          description: "Running guests are served, new ones are not. See 'ovn-metadata status'."
      - alert: MetadataGuestsNotServed
        expr: sum by (instance) (ovn_metadata_guests{state!="served"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} guests on {{ $labels.instance }} are not served."
          description: "'ovn-metadata status' lists them, and 'ovn-metadata explain PORT' says why."
      - alert: MetadataRequestsFail
        expr: >
          sum by (instance) (rate(ovn_metadata_requests_total{status=~"403|5.."}[5m]))
          / sum by (instance) (rate(ovn_metadata_requests_total[5m])) > 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over a tenth of the requests on {{ $labels.instance }} fail."
          description: "403 is a wrong shared secret; 503 and 504 are a backend that is away or slow."
      - alert: MetadataKeepsRepairing
        expr: increase(ovn_metadata_repairs_total[30m]) > 10
        labels: {severity: warning}
        annotations:
          summary: "Something on {{ $labels.instance }} keeps undoing the agent's work."
          description: "The log says what was repaired. Look for a second metadata agent."
