# yaml-language-server: $schema=../../docs/pipeline.schema.json
# The orders of ../orders, from a topic. With a broker at KAFKA_BROKERS:
#   kcat -P -b localhost:9092 -t orders -l ../orders/raw/2026-06-29.jsonl
#   cupel run pipeline.yaml --watch 100ms
name: orders
source:
  path: "kafka://${KAFKA_BROKERS:-localhost:9092}/orders"
  format: json
silver:
  path: lake/orders
columns:
  - {name: order_id, type: string}
  - {name: customer_id, type: bigint, required: true}
  - {name: status, type: string}
  - {name: total, type: "decimal(12,2)"}
  - {name: placed_at, type: timestamp, required: true}
  - {name: updated_at, type: timestamp, required: true}
  - {name: sent_at, type: timestamp, from: _kafka.timestamp}
  - {name: kafka_offset, type: bigint, from: _kafka.offset}
dedup:
  key: [order_id]
  latest_by: updated_at
  mode: upsert
rules:
  - {name: UNKNOWN_STATUS, check: "status IN ('placed', 'shipped', 'cancelled')"}
