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
      - alert: MetadataBackendFailing
        expr: ovn_metadata_backend_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The backend of {{ $labels.instance }} is failing."
          description: "Running guests get their last good answers. See 'ovn-metadata status'."
      - alert: MetadataSignatureRefused
        expr: ovn_metadata_signature_accepted == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Nova refuses the signature of {{ $labels.instance }}."
          description: "Its metadata_proxy_shared_secret is not Nova's. Correct it, and reload the agent."
      - alert: MetadataCertificateExpires
        expr: ovn_metadata_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.option }} on {{ $labels.instance }} expires within two weeks."
          description: "Replace the file. The agent needs no signal."
      - alert: MetadataSouthboundUnstable
        expr: count by (instance) (count_over_time(ovn_metadata_southbound_server_info[30m])) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has used {{ $value }} southbound servers in half an hour."
          description: "The agent's log says why it left each."
      - alert: MetadataVersionsDiffer
        expr: count(count by (version) (ovn_metadata_build_info)) > 1
        for: 1d
        labels: {severity: info}
        annotations:
          summary: "The hosts have run {{ $value }} versions of the agent for a day."
          description: "'ovn-metadata status --fleet' lists them."
      - alert: MetadataBootsWait
        expr: ovn_metadata_boots_waiting > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} booting guests on {{ $labels.instance }} wait for the backend."
          description: "'ovn-metadata status' names them, and the cause."
      - alert: MetadataBootsGivenUp
        expr: increase(ovn_metadata_boots_given_up_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A guest on {{ $labels.instance }} has booted without its metadata."
          description: "It waited for the backend in vain, and tries again at its next boot."
      - alert: MetadataAgentInTrouble
        expr: ovn_metadata_conditions > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} has the condition {{ $labels.kind }}."
          description: "'ovn-metadata status' names the cause."
      - alert: MetadataProcessesReplaced
        expr: >
          increase(ovn_metadata_proxy_restarts_total[30m]) > 2
          or increase(ovn_metadata_helper_restarts_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "The proxy or the helper on {{ $labels.instance }} keeps ending or hanging."
          description: "The agent's log says why each was replaced."
      - alert: MetadataAgentShortOfDescriptors
        expr: process_open_fds{job="ovn-metadata"} / process_max_fds > 0.9
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} is running out of file descriptors."
          description: "Raise LimitNOFILE= in its unit."
      - alert: MetadataLogLinesDropped
        expr: increase(ovn_metadata_log_lines_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} drops log lines."
          description: "Guests are served. Look for a full disk, or a reader that has stopped."
      - alert: MetadataKeepsRepairing
        expr: increase(ovn_metadata_repairs_total[30m]) > 10
        labels: {severity: warning}
        annotations:
          summary: "Something on {{ $labels.instance }} keeps undoing the agent's work."
          description: "The log says what was repaired. Look for a second agent, or a haproxy that hangs."
