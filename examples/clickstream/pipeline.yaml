# yaml-language-server: $schema=../../docs/pipeline.schema.json
# Two days of events. Three are repeats, one has a negative amount, and the second day brings a new field.
name: clickstream
source:
  path: events
  format: jsonl
silver:
  path: lake/clickstream
  partition_by: [event_date]
columns:
  - {name: event_id, type: string}
  - {name: user_id, type: int}
  - {name: event_type, type: string}
  - {name: page, type: string}
  - {name: amount, type: "decimal(10,2)"}
  - {name: event_ts, type: timestamp, required: true}
  - {name: event_date, type: date, expr: CAST(event_ts AS DATE)}
dedup:
  key: [event_id]
  latest_by: event_ts
rules:
  - {name: NEGATIVE_AMOUNT, check: amount >= 0}
  - {name: UNKNOWN_EVENT_TYPE, check: "event_type IN ('view', 'click', 'purchase')"}
consumers:
  - SELECT event_date, sum(amount) FROM silver GROUP BY 1
