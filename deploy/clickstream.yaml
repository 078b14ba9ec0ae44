# The pipeline for a workload that `cupel generate "$WORKLOAD"` wrote to an object store.
name: clickstream
source: {path: "${WORKLOAD}/bronze/date={date}", format: jsonl}
silver: {path: "${WORKLOAD}/lake/clickstream", partition_by: [event_date]}
columns:
  - {name: event_id, type: string}
  - {name: user_id, type: bigint}
  - {name: event_type, type: string}
  - {name: event_ts, type: timestamp, required: true}
  - {name: amount, type: double}
  - {name: session_id, type: string}
  - {name: page_url, type: string}
  - {name: device_type, type: string}
  - {name: country_code, type: string}
  - {name: event_date, type: date, expr: CAST(event_ts AS DATE)}
dedup: {key: [event_id], latest_by: event_ts}
rules:
  - {name: UNKNOWN_EVENT_TYPE, check: "event_type IN ('view', 'click', 'purchase')"}
  - {name: NEGATIVE_AMOUNT, check: amount >= 0}
