# yaml-language-server: $schema=../../docs/pipeline.schema.json
# A replica of a PostgreSQL table, from Debezium's events. The sample events are synthetic. See ../../docs/changes.md.
name: orders
source:
  path: raw
  format: jsonl
  envelope: debezium
silver:
  path: lake/orders
  properties:
    delta.enableDeletionVectors: true
columns:
  - {name: order_id, type: bigint}
  - {name: customer_id, type: bigint, required: true}
  - {name: status, type: string}
  - {name: note, type: string}
dedup:
  key: [order_id]
