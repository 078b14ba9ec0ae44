//! Writes rows as a table's data files, in bounded memory however many partitions they span.

use std::collections::{BTreeMap, HashMap};
use std::ops::ControlFlow;
use std::{iter, mem};

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{take, take_record_batch};
use arrow::row::{RowConverter, SortField};
use cupel_common::dictionary::decode_dictionary;
use cupel_common::{Context, Result};
use cupel_storage::{Storage, display_url};
use uuid::Uuid;

use super::file_writer::{DataFileWriter, FileWriteListener, WriteContext};
use super::partition_buffer::{PartitionBuffer, SpillDirectory};
use super::row_group_copy::{MIN_COPIED_BYTES, MIN_COPIED_ROWS};
use super::table_reader::DataFileReader;
use super::write_options::WriteOptions;
use crate::data_file::{DataFile, ICEBERG_DATA_DIRECTORY, OWN_FILE_PREFIX, encode_file_path, is_own_file};
use crate::descriptor::TableDescriptor;
use crate::literal::Literal;
use crate::metadata::TableFormat;
use crate::partition::{self, PartitionValues, VERBATIM_FILE_SUFFIX, VerbatimValues};

/// The memory that an open file needs besides its pending row group.
const OPEN_FILE_BYTES: u64 = 32 << 20;
const MAX_OPEN_FILES: u64 = 16;
/// Bounds the pending row groups of all open files together.
const MAX_PENDING_BYTES: u64 = 64 << 20;

pub type ListenerFactory<'a> = &'a dyn Fn(&DataFile) -> Result<Option<Box<dyn FileWriteListener>>>;

struct Partition {
    values: PartitionValues,
    has_verbatim_value: bool,
    file_writer: Option<DataFileWriter>,
}

/// Streams the first few partitions to open files. The rows of the others are buffered in up to half of the memory
/// limit, and then spilled. They are written one partition at a time.
pub struct TableWriter<'a> {
    context: WriteContext<'a>,
    listener_factory: ListenerFactory<'a>,
    memory_limit_bytes: u64,
    /// Is created for the first batch, whose partition values determine its types.
    row_converter: Option<RowConverter>,
    verbatim_values: VerbatimValues,
    /// Caches `ids_by_values` by the row format of the values, for the current `verbatim_values`.
    ids_by_key: HashMap<Box<[u8]>, usize>,
    /// A partition's id is its index in `partitions`.
    ids_by_values: HashMap<PartitionValues, usize>,
    partitions: Vec<Partition>,
    buffer: PartitionBuffer,
    spill_directory: Option<SpillDirectory>,
    written_files: Vec<DataFile>,
}

impl<'a> TableWriter<'a> {
    pub fn new(
        storage: &'a Storage,
        descriptor: &'a TableDescriptor,
        options: &'a WriteOptions,
        listener_factory: ListenerFactory<'a>,
        memory_limit_bytes: u64,
    ) -> Result<Self> {
        let mut writer = Self {
            context: WriteContext::new(storage, descriptor, options),
            listener_factory,
            memory_limit_bytes,
            row_converter: None,
            verbatim_values: VerbatimValues::default(),
            ids_by_key: HashMap::new(),
            ids_by_values: HashMap::new(),
            partitions: Vec::new(),
            buffer: PartitionBuffer::default(),
            spill_directory: None,
            written_files: Vec::new(),
        };
        if let Some(file) = &options.source_file {
            writer.set_source_file(file)?;
        }
        Ok(writer)
    }

    /// Without a `spill_directory`, each partition gets another file whenever the buffer is full.
    pub fn with_spill_directory(self, spill_directory: Option<SpillDirectory>) -> Self {
        Self { spill_directory, ..self }
    }

    /// Declares that the next rows come from the stored `file`, so that they keep its ambiguous partition values.
    pub fn set_source_file(&mut self, file: &DataFile) -> Result<()> {
        let verbatim_values = VerbatimValues::from_file(file, self.context.descriptor)?;
        if verbatim_values != self.verbatim_values {
            self.verbatim_values = verbatim_values;
            self.ids_by_key.clear();
        }
        Ok(())
    }

    /// The partitions with lower ids are streamed.
    fn max_open_files(&self) -> usize {
        (self.memory_limit_bytes / 2 / OPEN_FILE_BYTES).clamp(1, MAX_OPEN_FILES) as usize
    }

    /// `batch` has all of the table's columns. A string column can be a dictionary: see [`Self::release_dictionaries`].
    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let mut streamed_rows = self.group_rows_by_partition(batch)?;
        let buffered_rows = streamed_rows.split_off(&self.max_open_files());
        for (id, rows) in streamed_rows {
            if rows.len() == batch.num_rows() {
                self.write_to_partition(id, batch)?;
            } else {
                self.write_to_partition(id, &take_record_batch(batch, &UInt32Array::from(rows))?)?;
            }
        }
        if !buffered_rows.is_empty() {
            self.buffer.push(batch, buffered_rows)?;
        }
        if self.buffer.memory_bytes() > self.memory_limit_bytes / 2 {
            match &self.spill_directory {
                Some(directory) if self.buffer.can_spill() => self.buffer.spill(directory)?,
                _ => self.write_buffered_rows()?,
            }
        }
        self.limit_pending_bytes()
    }

    /// Appends the row groups of the table's `file` without decoding them. Returns `false`, and writes nothing, if they
    /// are small or differ from what this writer would encode.
    pub fn try_copy_file(&mut self, file: &DataFile) -> Result<bool> {
        let WriteContext { storage, descriptor, .. } = self.context;
        let is_large = file.size >= MIN_COPIED_BYTES || file.row_count() >= Some(MIN_COPIED_ROWS);
        if !is_large || !is_own_file(&file.path) || file.deleted_rows.is_some() || file.row_lineage.is_some() {
            return Ok(false);
        }
        let mut first_batch = None;
        DataFileReader::new(storage, descriptor, descriptor.list_column_indexes()).read_stored_rows(file, |batch| {
            first_batch = Some(batch);
            Ok(ControlFlow::Break(()))
        })?;
        let Some(first_batch) = first_batch else { return Ok(false) };
        let Some((id, _)) = self.group_rows_by_partition(&first_batch)?.pop_first() else { return Ok(false) };
        // The rows of a file from an earlier partition spec can belong to several partitions.
        let (_, partition_values) = self.format_partition(&self.partitions[id]);
        if id >= self.max_open_files() || partition_values != file.partition_values {
            return Ok(false);
        }
        let url = display_url(&file.resolve_url(&descriptor.url)?).to_string();
        let Some((encoded_file, properties)) = self.context.open_for_copy(file, &first_batch).context(&url)? else {
            return Ok(false);
        };
        self.append_to_partition(id, |writer, context| {
            writer.copy_file(file, &encoded_file, properties, context).context(&url)
        })?;
        Ok(true)
    }

    /// Drops all references to the dictionaries of earlier batches. The memory limit does not cover those.
    pub fn release_dictionaries(&mut self) -> Result<()> {
        let (writers, context) = self.list_open_writers();
        writers.into_iter().try_for_each(|writer| writer.release_dictionaries(context))
    }

    /// Returns the writers of the streamed partitions, and the context that their methods take.
    fn list_open_writers(&mut self) -> (Vec<&mut DataFileWriter>, &WriteContext<'_>) {
        let streamed_count = self.max_open_files();
        let streamed_partitions = self.partitions.iter_mut().take(streamed_count);
        (streamed_partitions.filter_map(|partition| partition.file_writer.as_mut()).collect(), &self.context)
    }

    pub fn finish(self) -> Result<Vec<DataFile>> {
        let WriteContext { storage, options, .. } = self.context;
        let files = self.finish_unsynced()?;
        options.sync_files(storage, &files)?;
        Ok(files)
    }

    /// The files have to be passed to [`WriteOptions::sync_files`] before they are committed.
    pub fn finish_unsynced(mut self) -> Result<Vec<DataFile>> {
        for id in 0..self.partitions.len() {
            self.close_file(id)?;
        }
        self.write_buffered_rows()?;
        Ok(self.written_files)
    }

    /// Flushes the largest pending row group if those of all open files exceed their share of the memory limit.
    fn limit_pending_bytes(&mut self) -> Result<()> {
        let max_pending_bytes = (self.memory_limit_bytes / 3).min(MAX_PENDING_BYTES);
        let (writers, context) = self.list_open_writers();
        let pending_bytes: u64 = writers.iter().map(|writer| writer.pending_bytes()).sum();
        if pending_bytes > max_pending_bytes
            && let Some(largest) = writers.into_iter().max_by_key(|writer| writer.pending_bytes())
        {
            largest.flush(context)?;
        }
        Ok(())
    }

    fn compute_partition_columns(&self, batch: &RecordBatch) -> Result<Vec<ArrayRef>> {
        let descriptor = self.context.descriptor;
        match descriptor.format {
            TableFormat::Delta => {
                descriptor.partition_by.iter().map(|&column| decode_dictionary(batch.column(column))).collect()
            }
            TableFormat::Iceberg => {
                descriptor.partition_fields.iter().map(|field| field.compute_values(batch)).collect()
            }
        }
    }

    /// Returns the row indexes of `batch` by partition id.
    fn group_rows_by_partition(&mut self, batch: &RecordBatch) -> Result<BTreeMap<usize, Vec<u32>>> {
        let columns = self.compute_partition_columns(batch)?;
        // Each run is a range of consecutive rows with equal partition values.
        let runs = match batch.num_rows() {
            0 => return Ok(BTreeMap::new()),
            row_count if columns.is_empty() => iter::once(0..row_count).collect(),
            _ => arrow::compute::partition(&columns)?.ranges(),
        };
        let run_starts = UInt32Array::from_iter_values(runs.iter().map(|run| run.start as u32));
        let run_values = columns.iter().map(|array| take(array, &run_starts, None)).collect::<Result<Vec<_>, _>>()?;
        let row_converter = match &mut self.row_converter {
            Some(row_converter) => row_converter,
            empty => empty.insert(RowConverter::new(
                columns.iter().map(|array| SortField::new(array.data_type().clone())).collect(),
            )?),
        };
        let keys = row_converter.convert_columns(&run_values)?;
        let mut rows_by_partition = BTreeMap::<usize, Vec<u32>>::new();
        for (index, run) in runs.into_iter().enumerate() {
            let key = if run_values.is_empty() { &[] } else { keys.row(index).data() };
            let id = match self.ids_by_key.get(key) {
                Some(&id) => id,
                None => {
                    let id = self.find_or_add_partition(&run_values, index)?;
                    self.ids_by_key.insert(key.into(), id);
                    id
                }
            };
            rows_by_partition.entry(id).or_default().extend(run.start as u32..run.end as u32);
        }
        Ok(rows_by_partition)
    }

    /// Returns the id of the partition whose values are at `row` of the partition `columns`.
    fn find_or_add_partition(&mut self, columns: &[ArrayRef], row: usize) -> Result<usize> {
        let descriptor = self.context.descriptor;
        let mut values = PartitionValues::with_capacity(columns.len());
        for (index, array) in columns.iter().enumerate() {
            values.push(match descriptor.format {
                TableFormat::Delta => {
                    partition::serialize_value(array, row, &descriptor.fields[descriptor.partition_by[index]])?
                }
                TableFormat::Iceberg => Literal::from_array(array, row)?.as_ref().map(Literal::to_string),
            });
        }
        let has_verbatim_value = self.verbatim_values.restore(&mut values);
        if let Some(&id) = self.ids_by_values.get(&values) {
            return Ok(id);
        }
        let id = self.partitions.len();
        self.ids_by_values.insert(values.clone(), id);
        self.partitions.push(Partition { values, has_verbatim_value, file_writer: None });
        Ok(id)
    }

    fn write_buffered_rows(&mut self) -> Result<()> {
        let mut buffer = mem::take(&mut self.buffer);
        for id in buffer.list_partitions() {
            buffer.read_partition(id, |batch| self.write_to_partition(id, batch))?;
            self.close_file(id)?;
        }
        Ok(())
    }

    fn write_to_partition(&mut self, id: usize, batch: &RecordBatch) -> Result<()> {
        self.append_to_partition(id, |writer, context| writer.write(batch, context))
    }

    /// Calls `append` with the open file of the partition `id`.
    fn append_to_partition(
        &mut self,
        id: usize,
        append: impl FnOnce(&mut DataFileWriter, &WriteContext<'_>) -> Result<()>,
    ) -> Result<()> {
        if self.partitions[id].file_writer.is_none() {
            self.partitions[id].file_writer = Some(self.create_file_writer(&self.partitions[id])?);
        }
        let writer = self.partitions[id].file_writer.as_mut().expect("the partition has an open file");
        append(writer, &self.context)?;
        if writer.is_full(&self.context) {
            self.close_file(id)?;
        }
        Ok(())
    }

    /// Returns the directory and the [`DataFile::partition_values`] of a file in `partition`.
    fn format_partition(&self, partition: &Partition) -> (String, BTreeMap<String, Option<String>>) {
        let descriptor = self.context.descriptor;
        let mut directory = match descriptor.format {
            TableFormat::Delta => String::new(),
            TableFormat::Iceberg => format!("{ICEBERG_DATA_DIRECTORY}/"),
        };
        let mut partition_values = BTreeMap::new();
        for (&column, value) in descriptor.partition_by.iter().zip(&partition.values) {
            let name = descriptor.fields[column].physical_name();
            directory += &partition::format_directory_name(name, value.as_deref());
            directory.push('/');
            partition_values.insert(name.to_owned(), value.clone());
        }
        for (field, value) in descriptor.partition_fields.iter().zip(&partition.values) {
            let text = value.as_ref().map(|value| field.format_directory_value(value, &descriptor.fields));
            directory += &partition::format_directory_name(&field.format_name(), text.as_deref().or(Some("null")));
            directory.push('/');
            partition_values.insert(field.format_key(), value.clone());
        }
        (directory, partition_values)
    }

    fn create_file_writer(&self, partition: &Partition) -> Result<DataFileWriter> {
        let (directory, partition_values) = self.format_partition(partition);
        let suffix = if partition.has_verbatim_value { VERBATIM_FILE_SUFFIX } else { ".parquet" };
        let unique_id = Uuid::new_v4().simple();
        let name = format!("{directory}{OWN_FILE_PREFIX}{:x}-{unique_id}{suffix}", self.context.options.transaction_id);
        let file = DataFile { path: encode_file_path(&name), partition_values, ..DataFile::default() };
        let listener = (self.listener_factory)(&file)?;
        Ok(DataFileWriter::new(file, listener))
    }

    fn close_file(&mut self, id: usize) -> Result<()> {
        if let Some(writer) = self.partitions[id].file_writer.take() {
            self.written_files.push(writer.finish(&self.context)?);
        }
        Ok(())
    }
}
