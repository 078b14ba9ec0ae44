//! Writes one data file.
//!
//! Rows are buffered until they fill a row group, which is then encoded one column at a time. So only one column's
//! dictionary and Bloom filter are in use at once, and they stay in the CPU cache.

use std::{mem, slice};

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, RecordBatch, make_array};
use arrow::datatypes::{DataType, FieldRef, SchemaRef};
use chrono::Utc;
use cupel_common::dictionary::{concat_decoded, decode_dictionaries};
use cupel_common::schema::{Field, FieldNaming, build_arrow_schema};
use cupel_common::{Error, Result};
use cupel_storage::{ObjectWriter, Storage};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{ArrowColumnWriter, ArrowWriterOptions, compute_leaves};
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::SchemaDescriptor;

use super::column_writers::{ColumnGroup, create_column_groups};
use super::encoding::choose_writer_properties;
use super::error::map_parquet_error;
use super::footer_statistics::collect_statistics;
use super::memory_size::estimate_batch_bytes;
use super::row_group_copy::EncodedFile;
use super::string_dictionaries::prepare_strings;
use super::table_reader::DataFileReader;
use super::variant_annotation::build_parquet_schema;
use super::write_options::WriteOptions;
use crate::data_file::DataFile;
use crate::descriptor::TableDescriptor;
use crate::metadata::TableFormat;

const ROW_GROUP_ROWS: usize = 1 << 17;
const ROW_GROUP_BYTES: u64 = 48 << 20;
/// Each row group adds to the footer, which every reader loads in full.
const MAX_ROW_GROUPS: usize = 2000;
/// The writer holds the metadata of each column chunk, about 1 KiB, until the file is closed.
const MAX_COLUMN_CHUNKS: usize = 40_000;
/// Batches with fewer rows on average are concatenated before they are encoded.
const MIN_BATCH_ROWS: usize = 256;

/// Derives data, such as an index, from a data file's rows as they are written.
pub trait FileWriteListener {
    fn write(&mut self, batch: &RecordBatch) -> Result<()>;
    /// Takes the rows of the stored `file`, which are appended without being decoded.
    fn copy_file(&mut self, storage: &Storage, descriptor: &TableDescriptor, file: &DataFile) -> Result<()> {
        let reader = DataFileReader::new(storage, descriptor, descriptor.list_column_indexes());
        reader.read_rows(file, None, |batch| self.write(&batch))
    }
    fn finish(self: Box<Self>, file: &mut DataFile) -> Result<()>;
}

/// Returns a Parquet writer that embeds no Arrow schema. The default `properties` select Snappy compression.
pub fn create_parquet_writer(
    sink: ObjectWriter,
    schema: SchemaRef,
    properties: Option<WriterProperties>,
) -> Result<ArrowWriter<ObjectWriter>> {
    let properties =
        properties.unwrap_or_else(|| WriterProperties::builder().set_compression(Compression::SNAPPY).build());
    let options = ArrowWriterOptions::new()
        .with_properties(properties)
        .with_skip_arrow_metadata(true)
        .with_parquet_schema(build_parquet_schema(&schema).map_err(map_parquet_error)?);
    ArrowWriter::try_new_with_options(sink, schema, options).map_err(map_parquet_error)
}

/// The state that all files of one table writer share.
pub struct WriteContext<'a> {
    pub storage: &'a Storage,
    pub descriptor: &'a TableDescriptor,
    pub options: &'a WriteOptions,
    /// The indexes of the table's fields that are not partition columns.
    data_columns: Vec<usize>,
    data_fields: Vec<Field>,
    file_schema: SchemaRef,
}

impl<'a> WriteContext<'a> {
    pub fn new(storage: &'a Storage, descriptor: &'a TableDescriptor, options: &'a WriteOptions) -> Self {
        let data_columns =
            Vec::from_iter((0..descriptor.fields.len()).filter(|column| !descriptor.partition_by.contains(column)));
        let data_fields = Vec::from_iter(data_columns.iter().map(|&column| descriptor.fields[column].clone()));
        let mut file_fields = data_fields.clone();
        if descriptor.format == TableFormat::Iceberg {
            clear_mapped_names(&mut file_fields);
        }
        let file_schema = build_arrow_schema(&file_fields, FieldNaming::Physical);
        Self { storage, descriptor, options, data_columns, data_fields, file_schema }
    }

    /// Returns the Parquet schema and the properties of a file that starts with `batches`.
    fn plan_file(
        &self,
        batches: &[RecordBatch],
        max_row_group_rows: usize,
    ) -> Result<(SchemaDescriptor, WriterProperties)> {
        let schema = build_parquet_schema(&self.file_schema).map_err(map_parquet_error)?;
        let properties =
            choose_writer_properties(self.descriptor, self.options, &schema, batches, max_row_group_rows as u64)?;
        Ok((schema, properties))
    }

    /// Returns `None` if the rows of the stored `file` have to be encoded again. `first_batch` has its first rows.
    pub fn open_for_copy(
        &self,
        file: &DataFile,
        first_batch: &RecordBatch,
    ) -> Result<Option<(EncodedFile, WriterProperties)>> {
        let object = self.storage.open(&file.resolve_url(&self.descriptor.url)?, None)?;
        let encoded_file = EncodedFile::open(object, file.size)?;
        let (schema, properties) = self.plan_file(slice::from_ref(first_batch), ROW_GROUP_ROWS)?;
        Ok(encoded_file.is_copyable(&schema, &properties).then_some((encoded_file, properties)))
    }
}

/// Iceberg's readers match columns by id, so its files can have the names that users see.
fn clear_mapped_names(fields: &mut [Field]) {
    for field in fields {
        field.mapped_name = None;
        clear_mapped_names(field.ty.children_mut());
    }
}

pub struct DataFileWriter {
    file: DataFile,
    listener: Option<Box<dyn FileWriteListener>>,
    /// Is created for the first row group, whose rows determine the encodings.
    encoder: Option<FileEncoder>,
    pending_batches: Vec<RecordBatch>,
    pending_row_count: usize,
    pending_bytes: u64,
}

impl DataFileWriter {
    pub fn new(file: DataFile, listener: Option<Box<dyn FileWriteListener>>) -> Self {
        Self { file, listener, encoder: None, pending_batches: Vec::new(), pending_row_count: 0, pending_bytes: 0 }
    }

    pub fn pending_bytes(&self) -> u64 {
        self.pending_bytes
    }

    /// `batch` has all of the table's columns.
    pub fn write(&mut self, batch: &RecordBatch, context: &WriteContext<'_>) -> Result<()> {
        if let Some(listener) = &mut self.listener {
            listener.write(batch)?;
        }
        self.pending_batches.push(batch.clone());
        self.pending_row_count += batch.num_rows();
        self.pending_bytes += estimate_batch_bytes(batch) as u64;
        let max_pending_bytes = ROW_GROUP_BYTES.min(context.options.get_target_file_size(context.descriptor));
        if self.pending_row_count >= ROW_GROUP_ROWS || self.pending_bytes >= max_pending_bytes {
            self.flush(context)?;
        }
        Ok(())
    }

    /// Appends the stored `file`. The other arguments come from [`WriteContext::open_for_copy`].
    pub fn copy_file(
        &mut self,
        file: &DataFile,
        encoded_file: &EncodedFile,
        properties: WriterProperties,
        context: &WriteContext<'_>,
    ) -> Result<()> {
        self.flush(context)?;
        if let Some(listener) = &mut self.listener {
            listener.copy_file(context.storage, context.descriptor, file)?;
        }
        let encoder = match &mut self.encoder {
            Some(encoder) => encoder,
            None => self.encoder.insert(FileEncoder::create(context, &self.file, properties)?),
        };
        encoded_file.copy_row_groups(&mut encoder.writer)
    }

    /// Writes the pending rows if they fill half of a row group, and otherwise decodes their dictionaries.
    pub fn release_dictionaries(&mut self, context: &WriteContext<'_>) -> Result<()> {
        let mut columns = self.pending_batches.iter().flat_map(RecordBatch::columns);
        if !columns.any(|column| column.as_any_dictionary_opt().is_some()) {
            return Ok(());
        }
        if self.pending_row_count >= ROW_GROUP_ROWS / 2 {
            return self.flush(context);
        }
        self.pending_batches = self.pending_batches.iter().map(decode_dictionaries).collect::<Result<_>>()?;
        Ok(())
    }

    pub fn is_full(&self, context: &WriteContext<'_>) -> bool {
        let Some(FileEncoder { writer, .. }) = &self.encoder else { return false };
        writer.bytes_written() as u64 >= context.options.get_target_file_size(context.descriptor)
            || writer.flushed_row_groups().len() >= MAX_ROW_GROUPS
            || writer.flushed_row_groups().len() * writer.schema_descr().num_columns() >= MAX_COLUMN_CHUNKS
    }

    /// Writes the pending rows as a row group.
    pub fn flush(&mut self, context: &WriteContext<'_>) -> Result<()> {
        self.write_pending_rows(context, ROW_GROUP_ROWS)
    }

    /// `max_row_group_rows` sizes the Bloom filters, which then shrink to fit the values of each row group.
    fn write_pending_rows(&mut self, context: &WriteContext<'_>, max_row_group_rows: usize) -> Result<()> {
        let batches = mem::take(&mut self.pending_batches);
        let row_count = mem::take(&mut self.pending_row_count);
        self.pending_bytes = 0;
        if row_count == 0 {
            return Ok(());
        }
        let encoder = match &mut self.encoder {
            Some(encoder) => encoder,
            None => {
                let (_, properties) = context.plan_file(&batches, max_row_group_rows)?;
                self.encoder.insert(FileEncoder::create(context, &self.file, properties)?)
            }
        };
        encoder.write_row_group(context, &batches, row_count)
    }

    pub fn finish(mut self, context: &WriteContext<'_>) -> Result<DataFile> {
        self.write_pending_rows(context, self.pending_row_count)?;
        let mut writer = self.encoder.expect("a file is opened for at least one row").writer;
        let key_columns = context.options.key_columns.iter().chain(&context.options.clustering_columns);
        let key_names = Vec::from_iter(key_columns.map(|&column| context.descriptor.fields[column].physical_name()));
        let metadata = writer.finish().map_err(map_parquet_error)?;
        self.file.statistics = collect_statistics(&metadata, &context.data_fields, &key_names);
        self.file.size = writer.inner_mut().finish()?;
        self.file.modification_time = Utc::now().timestamp_millis();
        if let Some(listener) = self.listener {
            listener.finish(&mut self.file)?;
        }
        Ok(self.file)
    }
}

struct FileEncoder {
    writer: SerializedFileWriter<ObjectWriter>,
    column_groups: Vec<ColumnGroup>,
}

impl FileEncoder {
    fn create(context: &WriteContext<'_>, file: &DataFile, properties: WriterProperties) -> Result<Self> {
        let sink = context.storage.create(&file.resolve_url(&context.options.output_directory)?)?;
        let arrow_writer = create_parquet_writer(sink, context.file_schema.clone(), Some(properties))?;
        let (writer, _) = arrow_writer.into_serialized_writer().map_err(map_parquet_error)?;
        let column_groups = create_column_groups(&writer, &context.file_schema).map_err(map_parquet_error)?;
        Ok(Self { writer, column_groups })
    }

    /// `row_count` is the sum over `batches`.
    fn write_row_group(&mut self, context: &WriteContext<'_>, batches: &[RecordBatch], row_count: usize) -> Result<()> {
        let row_group_index = self.writer.flushed_row_groups().len();
        let properties = self.writer.properties().clone();
        let mut row_group = self.writer.next_row_group().map_err(map_parquet_error)?;
        for group in &self.column_groups {
            let column_writers = group.writer_factory.create_column_writers(row_group_index);
            let mut column_writers = column_writers.map_err(map_parquet_error)?.into_iter();
            for index in group.columns.clone() {
                let column = context.data_columns[index];
                let field = &context.file_schema.fields()[index];
                let mut arrays = Vec::from_iter(batches.iter().map(|batch| batch.column(column).clone()));
                if row_count < MIN_BATCH_ROWS * arrays.len() {
                    arrays = vec![concat_decoded(&arrays)?];
                }
                if *field.data_type() == DataType::Utf8 {
                    arrays = prepare_strings(&arrays, properties.dictionary_enabled(&field.name().as_str().into()))?;
                }
                for leaf_writer in encode_column(field, arrays, &mut column_writers)? {
                    leaf_writer
                        .close()
                        .and_then(|chunk| chunk.append_to_row_group(&mut row_group))
                        .map_err(map_parquet_error)?;
                }
            }
        }
        row_group.close().map_err(map_parquet_error)?;
        self.writer.inner().start_sync();
        Ok(())
    }
}

/// Takes one of `column_writers` for each leaf of `field`, writes `arrays` to those, and returns them.
fn encode_column(
    field: &FieldRef,
    arrays: Vec<ArrayRef>,
    column_writers: &mut impl Iterator<Item = ArrowColumnWriter>,
) -> Result<Vec<ArrowColumnWriter>> {
    let mut leaf_writers = Vec::new();
    for mut array in arrays {
        if array.data_type() != field.data_type() && array.as_any_dictionary_opt().is_none() {
            array = make_array(rename_nested_fields(array.to_data(), field.data_type())?);
        }
        for (index, leaf) in compute_leaves(field, &array).map_err(map_parquet_error)?.iter().enumerate() {
            if index == leaf_writers.len() {
                leaf_writers.push(column_writers.next().expect("each leaf has a column writer"));
            }
            leaf_writers[index].write(leaf).map_err(map_parquet_error)?;
        }
    }
    Ok(leaf_writers)
}

/// Returns `data` with the nested field names of `target_type`.
fn rename_nested_fields(data: ArrayData, target_type: &DataType) -> Result<ArrayData> {
    let child_types: Vec<&DataType> = match target_type {
        DataType::Struct(fields) => fields.iter().map(|field| field.data_type()).collect(),
        DataType::List(child) | DataType::Map(child, _) => vec![child.data_type()],
        _ if data.data_type() == target_type => return Ok(data),
        _ => return Err(Error::failed(format!("a column of {} can't be stored as {target_type}", data.data_type()))),
    };
    let mut children = Vec::with_capacity(child_types.len());
    for (child, child_type) in data.child_data().iter().zip(child_types) {
        children.push(rename_nested_fields(child.clone(), child_type)?);
    }
    Ok(data.into_builder().data_type(target_type.clone()).child_data(children).build()?)
}
