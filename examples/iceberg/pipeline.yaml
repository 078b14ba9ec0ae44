# yaml-language-server: $schema=../../docs/pipeline.schema.json
# Sensor readings into an Iceberg table that needs no catalog. docs/iceberg.md runs it.
name: readings
source:
  path: raw
  format: jsonl
silver:
  path: lake/readings
  format: iceberg
  partition_by: ["days(read_at)", "bucket(4, sensor_id)"]
  bloom_columns: [sensor_id]
columns:
  - {name: reading_id, type: string}
  - {name: sensor_id, type: bigint, required: true}
  - {name: read_at, type: timestamp, required: true}
  - {name: celsius, type: "decimal(5,1)"}
dedup:
  key: [reading_id]
