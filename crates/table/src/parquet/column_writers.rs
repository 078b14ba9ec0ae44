//! Creates the column writers of a row group in groups. Each writer allocates its dictionary up front, which for all
//! columns of a wide table would take more memory than the rows.

use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::Schema;
use parquet::arrow::arrow_writer::ArrowRowGroupWriterFactory;
use parquet::errors::Result;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::Type;

const COLUMNS_PER_GROUP: usize = 256;

pub struct ColumnGroup {
    /// Indexes of the file's top-level columns.
    pub columns: Range<usize>,
    pub writer_factory: ArrowRowGroupWriterFactory,
}

/// Divides the columns of `writer`, whose Arrow schema is `schema`, into consecutive groups.
pub fn create_column_groups(
    writer: &SerializedFileWriter<impl Write + Send>,
    schema: &Schema,
) -> Result<Vec<ColumnGroup>> {
    let root = writer.schema_descr().root_schema();
    let column_count = schema.fields().len();
    let create_group = |start: usize| {
        let columns = start..column_count.min(start + COLUMNS_PER_GROUP);
        let parquet_fields = root.get_fields()[columns.clone()].to_vec();
        let group_root = Type::group_type_builder(root.name()).with_fields(parquet_fields).build()?;
        // A factory takes its Parquet schema and its properties from a file writer.
        let template = SerializedFileWriter::new(io::sink(), Arc::new(group_root), writer.properties().clone())?;
        let group_schema = Arc::new(Schema::new(schema.fields()[columns.clone()].to_vec()));
        Ok(ColumnGroup { columns, writer_factory: ArrowRowGroupWriterFactory::try_new(&template, group_schema)? })
    };
    (0..column_count).step_by(COLUMNS_PER_GROUP).map(create_group).collect()
}
