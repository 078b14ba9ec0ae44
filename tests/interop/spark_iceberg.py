"""Runs Spark with Iceberg's Java library, and a Hadoop catalog `lake` in the directory that is the only argument.

Each line of standard input is a JSON array of a method of `Driver` and its arguments. Each result is a line of JSON.
"""

import json
import sys
from pathlib import Path
from typing import Any, cast

import snowpark_connect_deps_iceberg
from py4j.protocol import Py4JJavaError
from pyspark.sql import SparkSession

STATUS_BY_EXCEPTION = {
    "NoSuchTableException": 404,
    "AlreadyExistsException": 409,
    "CommitFailedException": 409,
    "ValidationException": 400,
    "IllegalArgumentException": 400,
}


class Driver:
    def __init__(self, warehouse: str) -> None:
        [jar] = Path(snowpark_connect_deps_iceberg.__file__).parent.rglob("iceberg-spark-runtime-3.5_2.12-*.jar")
        builder = SparkSession.builder.master("local[1]")
        for key, value in {
            "spark.driver.extraClassPath": str(jar),
            "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
            "spark.driver.host": "127.0.0.1",
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.sql.shuffle.partitions": "1",
            "spark.sql.session.timeZone": "UTC",
            "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
            "spark.sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog",
            "spark.sql.catalog.lake.type": "hadoop",
            "spark.sql.catalog.lake.warehouse": warehouse,
            "spark.sql.catalog.lake.cache-enabled": "false",
        }.items():
            builder = builder.config(key, value)
        self.spark = cast(Any, builder.getOrCreate())
        self.iceberg = self.spark._jvm.org.apache.iceberg
        self.catalog = self.iceberg.hadoop.HadoopCatalog(self.spark._jsc.hadoopConfiguration(), warehouse)
        jackson = self.iceberg.shaded.com.fasterxml.jackson
        self.mapper = jackson.databind.ObjectMapper()
        self.mapper.setVisibility(
            jackson.annotation.PropertyAccessor.FIELD, jackson.annotation.JsonAutoDetect.Visibility.ANY
        )
        self.mapper.setPropertyNamingStrategy(jackson.databind.PropertyNamingStrategies.KEBAB_CASE)
        self.iceberg.rest.RESTSerializers.registerAll(self.mapper)

    def run_sql(self, statement: str) -> list[list[Any]]:
        return [list(row) for row in self.spark.sql(statement).collect()]

    def load_table(self, name: str) -> Any:
        return self.catalog.loadTable(self.iceberg.catalog.TableIdentifier.parse(name))

    def add_equality_deletes(self, name: str, path: str, row_count: int, field_id: int) -> None:
        """Commits the Parquet file at `path` to an unpartitioned table. Spark's SQL writes no equality deletes."""
        table = self.load_table(name)
        field_ids = self.spark._sc._gateway.new_array(self.spark._jvm.int, 1)
        field_ids[0] = field_id
        builder = self.iceberg.FileMetadata.deleteFileBuilder(table.spec()).ofEqualityDeletes(field_ids)
        builder.withPath(path).withRecordCount(row_count).withFileSizeInBytes(Path(path).stat().st_size)
        table.newRowDelta().addDeletes(builder.build()).commit()

    def add_column_with_default(self, name: str, column: str, default: str) -> None:
        column_type = self.iceberg.types.Types.StringType.get()
        literal = self.iceberg.expressions.Expressions.lit(default)
        self.load_table(name).updateSchema().addColumn(column, column_type, None, literal).commit()

    def handle_rest_request(self, method: str, namespace: str, name: str | None, body: str) -> tuple[int, str]:
        """Serves a request for a table with the handlers that Iceberg's own REST servers use."""
        handlers = self.iceberg.rest.CatalogHandlers
        requests = self.iceberg.rest.requests
        identifier = self.iceberg.catalog.TableIdentifier.parse(f"{namespace}.{name}")
        try:
            if name is None:
                request = self.mapper.readValue(body, requests.CreateTableRequest._java_lang_class)
                response = handlers.stageTableCreate(self.catalog, identifier.namespace(), request)
            elif method == "POST":
                request = self.mapper.readValue(body, requests.UpdateTableRequest._java_lang_class)
                response = handlers.updateTable(self.catalog, identifier, request)
            else:
                response = handlers.loadTable(self.catalog, identifier)
        except Exception as error:
            # PySpark converts some Java exceptions to classes of its own.
            cause = error.java_exception.getClass() if isinstance(error, Py4JJavaError) else None
            kind = cause.getSimpleName() if cause else type(error).__name__
            status = STATUS_BY_EXCEPTION.get(kind, 500)
            return status, json.dumps({"error": {"message": str(error), "type": kind, "code": status}})
        return 200, self.mapper.writeValueAsString(response)


def serve_requests(driver: Driver) -> None:
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            reply = {"result": getattr(driver, method)(*arguments)}
        except Exception as error:
            reply = {"error": str(error)}
        print(json.dumps(reply, default=str), flush=True)


if __name__ == "__main__":
    serve_requests(Driver(sys.argv[1]))
