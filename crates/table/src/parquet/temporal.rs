//! Converts a Parquet file's INT96 timestamps and legacy-calendar values as they are read.
//!
//! The Parquet decoder wraps an INT96 value that overflows 64 bits, possibly to a plausible timestamp. INT96 has the
//! same encodings as `FIXED_LEN_BYTE_ARRAY(12)`, so the decoder is given that type, and the bytes are converted here.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, TimestampMicrosecondArray, make_array};
use arrow::datatypes::{
    ArrowTimestampType, DataType, Date32Type, Field, FieldRef, Schema, SchemaRef, TimeUnit, TimestampMicrosecondType,
    TimestampMillisecondType,
};
use cupel_common::dictionary::create_batch;
use cupel_common::schema::UTC;
use cupel_common::{Context, Result};
use parquet::basic::Type as PhysicalType;
use parquet::file::metadata::{FileMetaData, ParquetMetaData, ParquetMetaDataBuilder};
use parquet::schema::types::{SchemaDescriptor, Type as ParquetType, TypePtr};

use crate::calendar::{LegacyCalendar, MICROS_PER_SECOND, SECONDS_PER_DAY, rebase_date};

const INT96_BYTES: usize = 12;
/// 1970-01-01, as a Julian day number.
const EPOCH_JULIAN_DAY: i128 = 2_440_588;

/// Returns `metadata` with each INT96 column declared as 12 bytes.
pub fn declare_int96_as_bytes(metadata: &ParquetMetaData) -> ParquetMetaData {
    let file = metadata.file_metadata();
    let schema = SchemaDescriptor::new(replace_int96_type(&file.schema_descr().root_schema_ptr()));
    let file = FileMetaData::new(file.version(), file.num_rows(), None, None, Arc::new(schema), None);
    ParquetMetaDataBuilder::new(file)
        .set_row_groups(metadata.row_groups().to_vec())
        .set_page_index(metadata.page_index().cloned())
        .build()
}

fn replace_int96_type(node: &TypePtr) -> TypePtr {
    let basic_info = node.get_basic_info().clone();
    match node.as_ref() {
        ParquetType::GroupType { fields, .. } => {
            Arc::new(ParquetType::GroupType { basic_info, fields: fields.iter().map(replace_int96_type).collect() })
        }
        &ParquetType::PrimitiveType { physical_type: PhysicalType::INT96, scale, precision, .. } => {
            let physical_type = PhysicalType::FIXED_LEN_BYTE_ARRAY;
            let type_length = INT96_BYTES as i32;
            Arc::new(ParquetType::PrimitiveType { basic_info, physical_type, type_length, scale, precision })
        }
        ParquetType::PrimitiveType { .. } => node.clone(),
    }
}

/// Converts decoded batches to [`Self::schema`].
pub struct TemporalConverter {
    /// The file's columns, with INT96 as UTC timestamps in microseconds.
    pub schema: SchemaRef,
    pub calendar: LegacyCalendar,
    pub has_int96: bool,
}

impl TemporalConverter {
    /// `arrow_schema` is what the Parquet decoder derives from `file`.
    pub fn new(file: &FileMetaData, arrow_schema: &SchemaRef) -> Self {
        let calendar = LegacyCalendar::from_footer(file.key_value_metadata().map_or(&[], Vec::as_slice));
        let leaves = file.schema_descr().columns().iter();
        let mut int96_flags = leaves.map(|leaf| leaf.physical_type() == PhysicalType::INT96);
        let has_int96 = int96_flags.clone().any(|is_int96| is_int96);
        if !has_int96 {
            return Self { schema: arrow_schema.clone(), calendar, has_int96 };
        }
        let fields: Vec<_> = arrow_schema.fields().iter().map(|field| map_field(field, &mut int96_flags)).collect();
        Self { schema: Arc::new(Schema::new(fields)), calendar, has_int96 }
    }

    /// `batch` has the file's top-level `columns`, in the file's order.
    pub fn convert_batch(&self, batch: RecordBatch, columns: &[usize]) -> Result<RecordBatch> {
        if columns.is_empty() || !(self.has_int96 || self.calendar.rebases_datetime) {
            return Ok(batch);
        }
        let mut projection = columns.to_vec();
        projection.sort_unstable();
        projection.dedup();
        let schema = Arc::new(self.schema.project(&projection)?);
        let mut arrays = Vec::with_capacity(projection.len());
        for (array, field) in batch.columns().iter().zip(schema.fields()) {
            arrays
                .push(self.convert_array(array, field.data_type()).context(format_args!("column `{}`", field.name()))?);
        }
        create_batch(&schema, arrays, batch.num_rows())
    }

    fn convert_array(&self, array: &ArrayRef, target: &DataType) -> Result<ArrayRef> {
        match (array.data_type(), target) {
            (DataType::FixedSizeBinary(_), DataType::Timestamp(..)) => self.convert_int96(array),
            (_, DataType::Struct(fields)) => self.convert_children(array, target, fields),
            (_, DataType::List(child) | DataType::Map(child, _)) => {
                self.convert_children(array, target, std::slice::from_ref(child))
            }
            _ if !self.calendar.rebases_datetime => Ok(array.clone()),
            (_, DataType::Date32) => {
                Ok(Arc::new(array.as_primitive::<Date32Type>().unary::<_, Date32Type>(rebase_date)))
            }
            // Spark rebases neither nanoseconds nor timestamps without a time zone.
            (_, DataType::Timestamp(TimeUnit::Millisecond, Some(_))) => {
                self.rebase_timestamps::<TimestampMillisecondType>(array, 1000)
            }
            (_, DataType::Timestamp(TimeUnit::Microsecond, Some(_))) => {
                self.rebase_timestamps::<TimestampMicrosecondType>(array, MICROS_PER_SECOND)
            }
            _ => Ok(array.clone()),
        }
    }

    fn convert_children(&self, array: &ArrayRef, target: &DataType, child_fields: &[FieldRef]) -> Result<ArrayRef> {
        let data = array.to_data();
        let mut children = Vec::with_capacity(child_fields.len());
        for (child, field) in data.child_data().iter().zip(child_fields) {
            children.push(self.convert_array(&make_array(child.clone()), field.data_type())?.to_data());
        }
        Ok(make_array(data.into_builder().data_type(target.clone()).child_data(children).build()?))
    }

    fn convert_int96(&self, array: &ArrayRef) -> Result<ArrayRef> {
        let micros = TimestampMicrosecondArray::from_unary(array.as_fixed_size_binary(), decode_int96);
        let timestamps: ArrayRef = Arc::new(micros.with_timezone(UTC));
        if !self.calendar.rebases_int96 {
            return Ok(timestamps);
        }
        self.rebase_timestamps::<TimestampMicrosecondType>(&timestamps, MICROS_PER_SECOND)
    }

    fn rebase_timestamps<T: ArrowTimestampType>(&self, array: &ArrayRef, units_per_second: i64) -> Result<ArrayRef> {
        let rebase = |timestamp| self.calendar.rebase_timestamp(timestamp, units_per_second);
        let rebased = array.as_primitive::<T>().try_unary::<_, T, _>(rebase)?;
        Ok(Arc::new(rebased.with_data_type(array.data_type().clone())))
    }
}

/// Gives each INT96 leaf of `field` its converted type. `int96_flags` yields one flag for each leaf.
fn map_field(field: &FieldRef, int96_flags: &mut impl Iterator<Item = bool>) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|field| map_field(field, int96_flags)).collect())
        }
        DataType::List(element) => DataType::List(map_field(element, int96_flags)),
        DataType::Map(entry, is_sorted) => DataType::Map(map_field(entry, int96_flags), *is_sorted),
        leaf_type => match int96_flags.next() {
            Some(true) if *leaf_type != DataType::Null => DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into())),
            _ => leaf_type.clone(),
        },
    };
    Arc::new(Field::clone(field).with_data_type(data_type))
}

/// Returns microseconds since 1970, saturated. `bytes` holds the nanoseconds of the day, then the Julian day number.
fn decode_int96(bytes: &[u8]) -> i64 {
    let nanos = i64::from_le_bytes(*bytes.first_chunk().expect("an INT96 value has 12 bytes"));
    let julian_day = i32::from_le_bytes(*bytes.last_chunk().expect("an INT96 value has 12 bytes"));
    let midnight = (i128::from(julian_day) - EPOCH_JULIAN_DAY) * i128::from(SECONDS_PER_DAY * MICROS_PER_SECOND);
    let micros = midnight + i128::from(nanos.div_euclid(1000));
    micros.clamp(i64::MIN.into(), i64::MAX.into()) as i64
}
