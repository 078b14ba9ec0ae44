# yaml-language-server: $schema=../../docs/pipeline.schema.json
# Orders that change: silver keeps the newest version of each.
# Run it, copy later/2026-06-30.jsonl into raw/, and run it again to see four of them replaced.
name: orders
source:
  path: raw
  format: jsonl
silver:
  path: lake/orders
  partition_by: [order_date]
columns:
  - {name: order_id, type: string}
  - {name: customer_id, type: bigint, required: true}
  - {name: status, type: string}
  - {name: total, type: "decimal(12,2)"}
  - {name: placed_at, type: timestamp, required: true}
  - {name: updated_at, type: timestamp, required: true}
  - {name: order_date, type: date, expr: CAST(placed_at AS DATE)}
dedup:
  key: [order_id]
  latest_by: updated_at
  mode: upsert
rules:
  - {name: UNKNOWN_STATUS, check: "status IN ('placed', 'shipped', 'cancelled')"}
