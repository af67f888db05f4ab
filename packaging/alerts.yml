# Example Prometheus rules for a fleet that runs Tripline. They expect the job name "tripline".
groups:
  - name: tripline
    rules:
      - alert: TriplineDown
        expr: up{job="tripline"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Tripline on {{ $labels.instance }} cannot be scraped."
      - alert: TriplineStalled
        expr: tripline_capture_stalled == 1 or tripline_watermark_lag_seconds > 5
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The capture {{ $labels.capture }} on {{ $labels.instance }} is not advancing."
      - alert: TriplineCaptureDisabled
        expr: tripline_capture_state{state="disabled"} == 1
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance }} cannot run {{ $labels.capture }}; its journal says why."
      - alert: TriplineReloadRefused
        expr: tripline_config_last_reload_successful == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} runs an older configuration than its file, and would not restart."
      - alert: TriplineLosingEvents
        expr: rate(tripline_lost_total{cause!="rate_limit"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.capture }} on {{ $labels.instance }} loses {{ $labels.event }}: {{ $labels.cause }}."
      - alert: TriplineShedding
        expr: rate(tripline_lost_total{cause="rate_limit"}[5m]) > 0
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.event }} on {{ $labels.instance }} stays above its rate limit."
      - alert: TriplineOutputFailing
        expr: >-
          tripline_output_up == 0
          or sum without (event) (rate(tripline_output_dropped_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.output }} output of {{ $labels.capture }} on {{ $labels.instance }} is failing."
      - alert: OutOfMemoryKill
        expr: increase(tripline_events_total{event="oom:mark_victim"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The OOM killer ran on {{ $labels.instance }}."
      - alert: SlowDisk
        expr: histogram_quantile(0.99, rate(tripline_span_duration_seconds_bucket{capture="disk"}[5m])) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One disk request in a hundred on {{ $labels.instance }} takes over half a second."
