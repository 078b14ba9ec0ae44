"""Avro and Protobuf that other libraries encode, in topics and in container files."""

import base64
import datetime
import importlib
import io
import json
import struct
import uuid
from collections.abc import Iterator
from decimal import Decimal
from importlib.resources import files
from pathlib import Path
from typing import Any

import fastavro
import pytest
from grpc_tools import protoc
from kafka_servers import SchemaRegistry, Topic, write_pipeline, write_properties
from mocks import Response
from readers import Row, query_delta_rs
from servers import SECRET, Cupel

TIME = datetime.datetime(2026, 6, 30, 10, 0, 0, 123456, datetime.UTC)
ADDRESS_SCHEMA = {"type": "record", "name": "shop.Address", "fields": [{"name": "city", "type": "string"}]}
# Each field's Avro type, its value, and the value that is stored if that differs.
AVRO_FIELDS: dict[str, tuple[Any, ...]] = {
    "id": ("long", -(2**63)),
    "flag": ("boolean", True),
    "ratio": ("float", 0.5),
    "weight": (["null", "double"], 1e300),
    "note": (["null", "string"], 'é"\n'),
    "blob": ("bytes", b"\xff\x00"),
    "empty": ("bytes", b""),
    "color": ({"type": "enum", "name": "Color", "symbols": ["RED", "BLUE"]}, "BLUE"),
    "tags": ({"type": "array", "items": "int"}, [1, 2]),
    "labels": ({"type": "map", "values": "long"}, {"a": 1}),
    "address": ("Address", {"city": "Oslo"}),
    "either": (["int", "string"], "five"),
    "price": (
        {"type": "bytes", "logicalType": "decimal", "precision": 38, "scale": 4},
        Decimal("-" + "9" * 24 + ".0001"),
    ),
    "day": ({"type": "int", "logicalType": "date"}, datetime.date(1, 1, 1)),
    "placed_at": ({"type": "long", "logicalType": "timestamp-micros"}, TIME),
    "local": ({"type": "long", "logicalType": "local-timestamp-micros"}, TIME.replace(tzinfo=None)),
    "clock": ({"type": "int", "logicalType": "time-millis"}, datetime.time(1, 2, 3, 4000), "01:02:03.004"),
    "trace_guid": (
        {"type": "fixed", "name": "Guid", "size": 16, "logicalType": "uuid"},
        bytes(15) + b"\1",
        str(uuid.UUID(int=1)),
    ),
}
ORDER_SCHEMA = {
    "type": "record",
    "name": "Order",
    "namespace": "shop",
    "fields": [{"name": name, "type": field[0]} for name, field in AVRO_FIELDS.items()],
}
ORDER = {name: field[1] for name, field in AVRO_FIELDS.items()}
STORED_ORDER = {name: field[-1] for name, field in AVRO_FIELDS.items()}
# A draft declares every timestamp with a time zone.
DRAFTED_ORDER = STORED_ORDER | {"local": TIME}
ID_SCHEMA = {"type": "record", "name": "Event", "fields": [{"name": "id", "type": "long"}]}

PROTO_FILES = {
    "address.proto": 'syntax = "proto3"; package shop; message Address { string city = 1; }',
    "order.proto": """
        syntax = "proto3";
        package shop;
        import "address.proto";
        import "google/protobuf/duration.proto";
        import "google/protobuf/struct.proto";
        import "google/protobuf/timestamp.proto";
        import "google/protobuf/wrappers.proto";
        message Ping { int64 id = 1; }
        message Envelope {
            map<string, string> headers = 1;
            message Order {
                enum Color { RED = 0; BLUE = 1; }
                int64 id = 1;
                uint64 big = 2;
                int32 zero = 3;
                optional int32 unset = 4;
                Color color = 5;
                bytes blob = 6;
                repeated sint32 tags = 7;
                map<int32, Address> places = 8;
                google.protobuf.Timestamp at = 9;
                google.protobuf.Duration took = 10;
                google.protobuf.StringValue nickname = 11;
                google.protobuf.Struct extra = 12;
                oneof payment { string card = 13; string cash = 14; }
            }
        }""",
}


@pytest.fixture
def registry() -> Iterator[SchemaRegistry]:
    with SchemaRegistry() as server:
        yield server


def frame_value(schema_id: int, body: bytes) -> bytes:
    return struct.pack(">bI", 0, schema_id) + body


def encode_avro(schema: Any, record: Row) -> bytes:
    buffer = io.BytesIO()
    fastavro.schemaless_writer(buffer, schema, record)
    return buffer.getvalue()


def parse_order_schema() -> Any:
    named_schemas: dict[str, Any] = {}
    fastavro.parse_schema(ADDRESS_SCHEMA, named_schemas)
    return fastavro.parse_schema(ORDER_SCHEMA, named_schemas)


def read_rows(cupel: Cupel, table: str, *column_names: str) -> list[Row]:
    columns = ", ".join(f'"{name}"' for name in column_names)
    return query_delta_rs(cupel.directory / table, f"SELECT {columns} FROM t ORDER BY 1")


def configure_source(
    cupel: Cupel, topic: Topic, registry: SchemaRegistry, source_format: str, columns: dict[str, str], **sections: Any
) -> None:
    source = {"path": topic.url, "format": source_format, "kafka": {"schema_registry": registry.url}}
    write_pipeline(cupel, source, columns, **sections)


def draft_and_run(cupel: Cupel, *init_args: object) -> None:
    (cupel.directory / "draft.yaml").write_text(cupel("init", *init_args)["pipeline"])
    cupel("run", "draft.yaml")


def test_avro_types_survive_every_command(cupel: Cupel, topic: Topic, registry: SchemaRegistry) -> None:
    reference = {"name": "shop.Address", "subject": "shop/address", "version": 3}
    registry.responses["/schemas/ids/1"] = {"schema": json.dumps(ORDER_SCHEMA), "references": [reference]}
    registry.responses["/subjects/shop/address/versions/3"] = {"schema": json.dumps(ADDRESS_SCHEMA)}
    topic.send_values([frame_value(1, encode_avro(parse_order_schema(), ORDER))])

    cupel("land", topic.url, "bronze", "--format", "avro", "--schema-registry", registry.url)
    assert read_rows(cupel, "bronze", *ORDER) == [STORED_ORDER]
    assert read_rows(cupel, "bronze", "_rescued_data") == [{"_rescued_data": None}]
    draft_and_run(cupel, topic.url, "--schema-registry", registry.url)
    assert read_rows(cupel, f"lake/{topic.name}", *ORDER) == [DRAFTED_ORDER]
    configure_source(cupel, topic, registry, "avro", {"id": "bigint"}, on_new_columns="add")
    cupel("run", "pipeline.yaml")
    assert read_rows(cupel, "silver", *ORDER) == [STORED_ORDER]


def compile_proto_files(directory: Path, monkeypatch: pytest.MonkeyPatch) -> Any:
    for name, text in PROTO_FILES.items():
        (directory / name).write_text(text)
    includes = [f"-I{directory}", f"-I{files('grpc_tools') / '_proto'}"]
    assert protoc.main(["protoc", *includes, f"--python_out={directory}", *PROTO_FILES]) == 0
    monkeypatch.syspath_prepend(directory)
    return importlib.import_module("order_pb2")


def test_protobuf_types_and_message_indexes(
    cupel: Cupel, topic: Topic, registry: SchemaRegistry, monkeypatch: pytest.MonkeyPatch
) -> None:
    types = compile_proto_files(cupel.directory, monkeypatch)
    guid = uuid.uuid4()
    reference = {"name": "address.proto", "subject": "address", "version": 1}
    schema = {"schemaType": "PROTOBUF", "schema": PROTO_FILES["order.proto"], "references": [reference]}
    registry.responses |= {"/schemas/ids/1": schema, f"/schemas/guids/{guid}": schema}
    registry.responses["/subjects/address/versions/1"] = {"schema": PROTO_FILES["address.proto"]}
    values = {"big": 2**64 - 1, "color": "BLUE", "blob": b"\xff", "tags": [-1], "at": TIME, "card": "visa"}
    order = types.Envelope.Order(id=1, places={7: {"city": "Oslo"}}, nickname={"value": ""}, **values)
    order.took.FromMilliseconds(-1500)
    order.extra.update({"list": [1.5, None, "a"]})
    nested_indexes = b"\4\2\0"
    unknown_field = b"\xf8\1\7"
    topic.send_values([frame_value(1, nested_indexes + order.SerializeToString())])
    topic.send_values([frame_value(1, b"\0" + types.Ping(id=2).SerializeToString() + unknown_field)])
    topic.send_values([types.Ping(id=3).SerializeToString()], headers={"__value_schema_id": b"\1" + guid.bytes + b"\0"})
    topic.send_values([frame_value(1, b"\2\x12"), frame_value(1, b"\0\x08")])

    expected = values | {
        "zero": 0,
        "unset": None,
        "cash": None,
        "places": {"7": {"city": "Oslo"}},
        "took": Decimal("-1.5"),
        "nickname": "",
        "extra": '{"list":[1.5,null,"a"]}',
    }
    result = cupel("land", topic.url, "bronze", "--format", "protobuf", "--schema-registry", registry.url)
    assert (result["rows"], result["rows_corrupt"]) == (5, 2)
    assert read_rows(cupel, "bronze", "id", *expected)[0] == {"id": 1} | expected
    configure_source(cupel, topic, registry, "protobuf", {"id": "bigint"})
    assert cupel("run", "pipeline.yaml")["quarantine_by_reason"] == {"PARSE_ERROR_MALFORMED_PROTOBUF": 2}
    assert read_rows(cupel, "silver", "id", "_rescued_data")[1:] == [
        {"id": 2, "_rescued_data": r'{"_unknown_fields":{"\\x":"f80107"}}'},
        {"id": 3, "_rescued_data": None},
    ]


def test_confluent_imports_need_no_reference(cupel: Cupel, topic: Topic, registry: SchemaRegistry) -> None:
    schema = """
        syntax = "proto3";
        import "confluent/meta.proto";
        import "confluent/type/decimal.proto";
        import "google/type/date.proto";
        message Event {
            confluent.type.Decimal id = 1 [(confluent.field_meta) = {params: [{key: "scale", value: "2"}]}];
            google.type.Date day = 2;
        }"""
    registry.responses["/schemas/ids/1"] = {"schemaType": "PROTOBUF", "schema": schema}
    topic.send_values([frame_value(1, bytes.fromhex("00 0a06 0a02fb2e 1802 1207 08ea0f 1006 181e"))])
    configure_source(cupel, topic, registry, "protobuf", {"id": "decimal(10,2)", "day": "date"})
    cupel("run", "pipeline.yaml")
    assert read_rows(cupel, "silver", "id", "day") == [{"id": Decimal("-12.34"), "day": TIME.date()}]


def test_json_schema_prefix_is_skipped(cupel: Cupel, topic: Topic) -> None:
    topic.send_values([frame_value(9, b'{"id": 1}'), b'{\n  "id": 2\n}', b""])
    write_pipeline(cupel, {"path": topic.url, "format": "json"}, {"id": "bigint"})
    assert cupel("run", "pipeline.yaml")["rows"]["quarantined"] == 1
    assert read_rows(cupel, "silver", "id") == [{"id": 1}, {"id": 2}]


@pytest.mark.parametrize("failure", [Response(503), Response(401), Response(404, b"<html>"), Response(200, b"<html>")])
def test_registry_outage_makes_no_dead_letter(
    cupel: Cupel, topic: Topic, registry: SchemaRegistry, failure: Response
) -> None:
    registry.responses["/schemas/ids/1"] = {"schema": json.dumps(ID_SCHEMA)}
    topic.send_values([frame_value(1, encode_avro(ID_SCHEMA, {"id": 1}))])
    configure_source(cupel, topic, registry, "avro", {"id": "bigint"})
    write_properties(cupel, {"schema.registry.basic.auth.user.info": f"tester:{SECRET}"})
    registry.failure = failure
    cupel("run", "pipeline.yaml", expected_exit_code=1)
    assert f"answered {failure.status}" in cupel.stderr
    registry.failure = None
    assert cupel("run", "pipeline.yaml")["rows"]["written"] == 1
    assert cupel("dlq", "summary", "pipeline.yaml")["pending"] == 0
    credentials = base64.b64encode(f"tester:{SECRET}".encode()).decode()
    assert {request.headers["authorization"] for request in registry.requests} == {f"Basic {credentials}"}


@pytest.mark.parametrize("first_format", ["avro", "json"])
def test_undecoded_message_keeps_its_bytes_for_a_replay(
    cupel: Cupel, topic: Topic, registry: SchemaRegistry, first_format: str
) -> None:
    values = [frame_value(1, encode_avro(ID_SCHEMA, {"id": record_id})) for record_id in (1, 10**12)]
    topic.send_values(values)
    configure_source(cupel, topic, registry, first_format, {"id": "bigint"})
    assert cupel("run", "pipeline.yaml")["rows"]["quarantined"] == 2
    assert [row["raw_bytes"] for row in read_rows(cupel, "silver_dlq", "source_offset", "raw_bytes")] == values

    registry.responses["/schemas/ids/1"] = {"schema": json.dumps(ID_SCHEMA)}
    configure_source(cupel, topic, registry, "avro", {"id": "bigint"})
    cupel("dlq", "replay", "pipeline.yaml")
    assert read_rows(cupel, "silver", "id") == [{"id": 1}, {"id": 10**12}]


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "zstandard", "bzip2", "xz"])
def test_container_file_with_each_codec(cupel: Cupel, codec: str) -> None:
    (cupel.directory / "orders").mkdir()
    with (cupel.directory / "orders/a.avro").open("wb") as file:
        fastavro.writer(file, parse_order_schema(), (ORDER | {"id": index} for index in range(500)), codec=codec)
    draft_and_run(cupel, "orders")
    assert read_rows(cupel, "lake/orders", *ORDER) == [DRAFTED_ORDER | {"id": index} for index in range(500)]


def test_container_file_is_landed_once_as_it_grows(cupel: Cupel) -> None:
    path = cupel.directory / "in/a.avro"
    path.parent.mkdir()
    write_pipeline(cupel, {"path": "in", "format": "avro"}, {"id": "smallint"})
    for ids, expected_written_count in [(range(20_000), 20_000), (range(20_000, 32_769), 12_768)]:
        with path.open("a+b") as file:
            fastavro.writer(file, ID_SCHEMA, ({"id": record_id} for record_id in ids))
        assert cupel("land", "in", "bronze", "--format", "avro")["rows"] == len(ids)
        assert cupel("run", "pipeline.yaml")["rows"]["written"] == expected_written_count
    assert read_rows(cupel, "silver_dlq", "source_offset", "raw_payload") == [
        {"source_offset": 32_768, "raw_payload": '{"id":32768}'}
    ]
    assert cupel("run", "pipeline.yaml")["status"] == "nothing_new"
    path.with_name("truncated.avro").write_bytes(path.read_bytes()[:-1])
    assert cupel("run", "pipeline.yaml", expected_exit_code=3)["files"]["failed"] == 1
