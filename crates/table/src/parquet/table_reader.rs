//! Reads a table's data file with the table's schema. It fills in partition values, resolves physical names, and
//! returns nulls for columns that were added after the file.

use std::collections::HashMap;
use std::ops::{ControlFlow, Range};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::{filter_record_batch, take};
use arrow::datatypes::SchemaRef;
use cupel_common::batch_size::{compute_batch_rows, split_batch};
use cupel_common::dictionary::{MIN_DICTIONARY_ROWS, create_batch};
use cupel_common::schema::{FieldNaming, build_arrow_schema};
use cupel_common::{Context, Error, Result};
use cupel_storage::{Storage, display_url};
use url::Url;

use super::chunk_reader::ObjectChunkReader;
use super::delete_reader::read_delete_files;
use super::file_reader::ParquetFile;
use super::read_ahead::INITIAL_PREFETCH_BYTES;
use super::row_group_pruning::{RowGroupFilter, RowGroupStatistics};
use super::schema_adapter::SchemaAdapter;
use crate::data_file::DataFile;
use crate::delta::read_deletion_vector;
use crate::descriptor::TableDescriptor;
use crate::literal::Literal;
use crate::metadata::TableFormat;
use crate::partition;

/// The size of the column chunks that are downloaded together, once a file's first row groups have been read.
const MAX_PREFETCH_BYTES: u64 = 16 << 20;

/// Selects row groups of a file.
#[derive(Clone)]
pub struct ScanRange<'a> {
    /// A row group is read only if its offset from [`ParquetFile::list_row_groups`] is in this range.
    pub bytes: Range<u64>,
    /// Skips whole row groups. The rows of the others are not filtered.
    pub row_group_filter: Option<&'a dyn RowGroupFilter>,
}

impl ScanRange<'_> {
    pub const ALL: Self = Self { bytes: 0..u64::MAX, row_group_filter: None };
}

struct SelectedRowGroup {
    index: usize,
    first_row: u64,
    /// Relative to `first_row`. `None` selects all rows.
    rows: Option<Vec<u64>>,
}

pub struct DataFileReader<'a> {
    storage: &'a Storage,
    pub(super) descriptor: &'a TableDescriptor,
    columns: Vec<usize>,
    schema: SchemaRef,
    bytes_read: Arc<AtomicU64>,
    /// By [`DataFile::path`], what [`Self::read_ahead`] has downloaded.
    prefetched_files: Arc<Mutex<HashMap<String, ObjectChunkReader>>>,
    keeps_dictionaries: bool,
}

impl<'a> DataFileReader<'a> {
    /// `columns` are indexes into `descriptor.fields`, in the order that batches will have.
    pub fn new(storage: &'a Storage, descriptor: &'a TableDescriptor, columns: Vec<usize>) -> Self {
        let fields = Vec::from_iter(columns.iter().map(|&column| descriptor.fields[column].clone()));
        let schema = build_arrow_schema(&fields, FieldNaming::Logical);
        Self {
            storage,
            descriptor,
            columns,
            schema,
            bytes_read: Arc::default(),
            prefetched_files: Arc::default(),
            keeps_dictionaries: false,
        }
    }

    /// Lets a string column of a batch be the dictionary that its file stores, for a [`super::TableWriter`]. Files with
    /// deleted rows are excluded, since few rows could then keep a large dictionary in memory.
    pub fn with_dictionaries(self, keeps_dictionaries: bool) -> Self {
        Self { keeps_dictionaries, ..self }
    }

    /// Returns a reader of the columns at `indexes` in [`Self::schema`]. It shares this reader's byte count and downloads.
    pub(super) fn project(&self, indexes: &[usize]) -> Self {
        let columns = indexes.iter().map(|&index| self.columns[index]).collect();
        Self {
            bytes_read: self.bytes_read.clone(),
            prefetched_files: self.prefetched_files.clone(),
            ..Self::new(self.storage, self.descriptor, columns)
        }
    }

    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Relaxed)
    }

    /// Returns the sorted numbers of the rows that are deleted from `file`.
    pub fn read_deleted_rows(&self, file: &DataFile) -> Result<Vec<u64>> {
        let Some(deleted_rows) = &file.deleted_rows else { return Ok(Vec::new()) };
        match self.descriptor.format {
            TableFormat::Delta => read_deletion_vector(self.storage, &self.descriptor.url, deleted_rows),
            TableFormat::Iceberg => read_delete_files(self.storage, self.descriptor, file, deleted_rows),
        }
    }

    /// Reads every row of `file` except the deleted ones and `excluded_rows`.
    pub fn read_live_rows(
        &self,
        file: &DataFile,
        excluded_rows: &[u64],
        mut emit: impl FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        let emit_batch = |batch, _| emit(batch).map(ControlFlow::Continue);
        self.read_range(file, ScanRange::ALL, excluded_rows, emit_batch).map(drop)
    }

    /// Returns whether `predicate` holds for a batch of the file's live rows. It stops reading at the first.
    pub fn has_matching_batch(
        &self,
        file: &DataFile,
        mut predicate: impl FnMut(RecordBatch) -> Result<bool>,
    ) -> Result<bool> {
        let test_batch =
            |batch, _| Ok(if predicate(batch)? { ControlFlow::Break(()) } else { ControlFlow::Continue(()) });
        Ok(self.read_range(file, ScanRange::ALL, &[], test_batch)?.is_break())
    }

    /// Like [`Self::read_live_rows`], for the row groups in `range`. With each batch, `emit` gets the number that the
    /// batch's first row had before any row was removed.
    pub fn read_range(
        &self,
        file: &DataFile,
        range: ScanRange<'_>,
        excluded_rows: &[u64],
        mut emit: impl FnMut(RecordBatch, u64) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        let mut skipped_rows = [&self.read_deleted_rows(file)?, excluded_rows].concat();
        skipped_rows.sort_unstable();
        self.read_row_groups(file, range, None, |batch, first_row| {
            let skipped_in_batch = slice_sorted_rows(&skipped_rows, first_row..first_row + batch.num_rows() as u64);
            if skipped_in_batch.is_empty() {
                return emit(batch, first_row);
            }
            let mut mask = vec![true; batch.num_rows()];
            for row in skipped_in_batch {
                mask[(row - first_row) as usize] = false;
            }
            emit(filter_record_batch(&batch, &BooleanArray::from(mask))?, first_row)
        })
    }

    /// Reads the sorted `selected_rows`, or all rows if that is `None`. Deleted rows are included.
    pub fn read_rows(
        &self,
        file: &DataFile,
        selected_rows: Option<&[u64]>,
        mut emit: impl FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        let emit_batch = |batch, _| emit(batch).map(ControlFlow::Continue);
        self.read_row_groups(file, ScanRange::ALL, selected_rows, emit_batch).map(drop)
    }

    /// Reads all rows, deleted ones included, until `emit` breaks.
    pub fn read_stored_rows(
        &self,
        file: &DataFile,
        mut emit: impl FnMut(RecordBatch) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        self.read_row_groups(file, ScanRange::ALL, None, |batch, _| emit(batch)).map(drop)
    }

    /// Like [`Self::read_rows`], for the row groups in `range`. Without `selected_rows`, `emit` gets the number of
    /// each batch's first row.
    pub(super) fn read_row_groups(
        &self,
        file: &DataFile,
        range: ScanRange<'_>,
        selected_rows: Option<&[u64]>,
        mut emit: impl FnMut(RecordBatch, u64) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        let url = file.resolve_url(&self.descriptor.url)?;
        let mut parquet = self.open_file(file, &url, selected_rows.is_some())?;
        if self.keeps_dictionaries
            && file.deleted_rows.is_none()
            && file.row_count() >= Some(MIN_DICTIONARY_ROWS as u64)
        {
            parquet.keep_dictionaries().context(display_url(&url))?;
        }
        let mut row_count = 0;
        let count_and_emit = |batch: RecordBatch, first_row| {
            row_count += batch.num_rows();
            emit(batch, first_row)
        };
        let flow =
            self.scan_file(file, &mut parquet, range, selected_rows, count_and_emit).context(display_url(&url))?;
        if flow.is_continue() && selected_rows.is_some_and(|rows| rows.len() != row_count) {
            return Err(Error::corrupt(format!("{} has fewer rows than its key index", display_url(&url))));
        }
        Ok(flow)
    }

    pub(super) fn lock_prefetched_files(&self) -> MutexGuard<'_, HashMap<String, ObjectChunkReader>> {
        self.prefetched_files.lock().expect("the lock is not poisoned")
    }

    /// `url` is that of `file`.
    pub(super) fn open_file(&self, file: &DataFile, url: &Url, loads_offset_index: bool) -> Result<ParquetFile> {
        let prefetched_reader = self.lock_prefetched_files().get(&file.path).cloned();
        let chunk_reader = match prefetched_reader {
            Some(chunk_reader) => chunk_reader,
            None => ObjectChunkReader::new(self.storage.open(url, None)?, file.size)
                .with_byte_counter(self.bytes_read.clone()),
        };
        ParquetFile::from_chunk_reader(chunk_reader, loads_offset_index).context(display_url(url))
    }

    fn select_row_groups(
        &self,
        parquet: &ParquetFile,
        range: ScanRange<'_>,
        selected_rows: Option<&[u64]>,
    ) -> Result<Vec<SelectedRowGroup>> {
        let mut row_groups = Vec::new();
        for (index, (rows, offset)) in parquet.list_row_groups().enumerate() {
            if !range.bytes.contains(&offset) {
                continue;
            }
            let selection = selected_rows.map(|selected_rows| {
                Vec::from_iter(slice_sorted_rows(selected_rows, rows.clone()).iter().map(|row| row - rows.start))
            });
            if selection.as_ref().is_some_and(Vec::is_empty) {
                continue;
            }
            if let Some(filter) = range.row_group_filter
                && !filter.may_match(&RowGroupStatistics { parquet, descriptor: self.descriptor, index })?
            {
                continue;
            }
            row_groups.push(SelectedRowGroup { index, first_row: rows.start, rows: selection });
        }
        Ok(row_groups)
    }

    fn scan_file(
        &self,
        file: &DataFile,
        parquet: &mut ParquetFile,
        range: ScanRange<'_>,
        selected_rows: Option<&[u64]>,
        mut emit: impl FnMut(RecordBatch, u64) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        SchemaAdapter { descriptor: self.descriptor }.check_matchable(parquet.schema().fields())?;
        let (file_columns, batch_indexes) = self.find_file_columns(parquet);
        // A column that the file lacks takes memory too.
        let row_bytes =
            self.columns.iter().map(|&column| self.descriptor.fields[column].ty.compute_fixed_bytes()).sum();
        let max_batch_rows = compute_batch_rows(row_bytes);
        let partition_values = self.parse_partition_values(file, &batch_indexes)?;
        let row_groups = self.select_row_groups(parquet, range, selected_rows)?;
        let mut prefetched_end = 0;
        for (position, row_group) in row_groups.iter().enumerate() {
            if position >= prefetched_end {
                // Many callers stop after the first batch.
                let max_bytes = if position == 0 { INITIAL_PREFETCH_BYTES } else { MAX_PREFETCH_BYTES };
                let indexes = row_groups[position..].iter().map(|row_group| row_group.index);
                prefetched_end = position + parquet.prefetch_row_groups(indexes, &file_columns, max_bytes)?;
            }
            let mut next_row = row_group.first_row;
            let flow = parquet.read_row_group(row_group.index, &file_columns, row_group.rows.as_deref(), |batch| {
                for (_, batch) in split_batch(batch, max_batch_rows) {
                    let first_row = next_row;
                    next_row += batch.num_rows() as u64;
                    let batch = self.adapt_batch(&batch, &batch_indexes, &partition_values)?;
                    if emit(self.fill_row_lineage(file, batch, first_row)?, first_row)?.is_break() {
                        return Ok(ControlFlow::Break(()));
                    }
                }
                Ok(ControlFlow::Continue(()))
            })?;
            if flow.is_break() {
                return Ok(flow);
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Returns the sorted indexes in `parquet` of the columns to read, and the index in that list of each of this
    /// reader's columns.
    pub(super) fn find_file_columns(&self, parquet: &ParquetFile) -> (Vec<usize>, Vec<Option<usize>>) {
        let adapter = SchemaAdapter { descriptor: self.descriptor };
        let fields = self.columns.iter().map(|&column| &self.descriptor.fields[column]);
        let mut indexes = adapter.find_file_columns(parquet.schema().fields(), fields);
        for (index, column) in indexes.iter_mut().zip(&self.columns) {
            index.take_if(|_| self.descriptor.partition_by.contains(column));
        }
        let mut file_columns = Vec::from_iter(indexes.iter().flatten().copied());
        file_columns.sort_unstable();
        file_columns.dedup();
        let batch_indexes = indexes.into_iter().map(|index| file_columns.binary_search(&index?).ok()).collect();
        (file_columns, batch_indexes)
    }

    /// Returns an entry for each of this reader's columns: an array of length 1 if it is a partition column that the
    /// file omits. The files that an Iceberg table has imported from Hive omit theirs too.
    fn parse_partition_values(
        &self,
        file: &DataFile,
        batch_indexes: &[Option<usize>],
    ) -> Result<Vec<Option<ArrayRef>>> {
        let parse_value = |(column, batch_index): (&usize, &Option<usize>)| {
            let field = &self.descriptor.fields[*column];
            if self.descriptor.partition_by.contains(column) {
                return partition::parse_value(file, field).map(Some);
            }
            match batch_index.map_or_else(|| file.get_identity_value(field), |_| None) {
                Some(Some(text)) => Literal::parse(text, &field.ty)?.to_array(&field.ty).map(Some),
                Some(None) => Ok(Some(new_null_array(&field.ty.to_arrow(FieldNaming::Logical), 1))),
                None => Ok(None),
            }
        };
        self.columns.iter().zip(batch_indexes).map(parse_value).collect()
    }

    /// `batch` has consecutive rows of `file`, from `first_row` on.
    fn fill_row_lineage(&self, file: &DataFile, batch: RecordBatch, first_row: u64) -> Result<RecordBatch> {
        let Some(lineage) = file.row_lineage.filter(|_| !self.columns.is_empty()) else { return Ok(batch) };
        let fill_column = |(&column, array): (&usize, &ArrayRef)| {
            lineage.fill_column(&self.descriptor.fields[column], array.clone(), first_row)
        };
        create_batch(
            &self.schema,
            self.columns.iter().zip(batch.columns()).map(fill_column).collect(),
            batch.num_rows(),
        )
    }

    /// Converts `batch`, which has the file's columns, to [`Self::schema`]. `batch_indexes` are those of
    /// [`Self::find_file_columns`].
    fn adapt_batch(
        &self,
        batch: &RecordBatch,
        batch_indexes: &[Option<usize>],
        partition_values: &[Option<ArrayRef>],
    ) -> Result<RecordBatch> {
        let adapter = SchemaAdapter { descriptor: self.descriptor };
        let row_count = batch.num_rows();
        let mut arrays = Vec::with_capacity(self.columns.len());
        for ((&column, batch_index), partition_value) in self.columns.iter().zip(batch_indexes).zip(partition_values) {
            arrays.push(match partition_value {
                Some(value) => take(value, &UInt32Array::from_value(0, row_count), None)?,
                None => {
                    let stored = batch_index.map(|index| batch.column(index));
                    adapter.adapt_column(stored, &self.descriptor.fields[column], row_count)?
                }
            });
        }
        create_batch(&self.schema, arrays, row_count)
    }
}

/// Returns those of `sorted_rows` that are in `range`.
pub(super) fn slice_sorted_rows(sorted_rows: &[u64], range: Range<u64>) -> &[u64] {
    let start = sorted_rows.partition_point(|&row| row < range.start);
    let end = sorted_rows.partition_point(|&row| row < range.end);
    &sorted_rows[start..end]
}
