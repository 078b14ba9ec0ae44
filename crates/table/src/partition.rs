//! Partition values, as table metadata and directory names serialize them.
//!
//! Most values have one meaning to every engine, and are written in a canonical form. A few are ambiguous: Spark
//! reads a timestamp without an offset in its session's time zone, and other engines read it in UTC. A rewrite copies
//! such a value verbatim, so that each engine reads what it read before.

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use cupel_common::schema::{Field, FieldNaming, Type};
use cupel_common::{Context, Error, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::data_file::{DataFile, is_own_file};
use crate::descriptor::TableDescriptor;
use crate::metadata::TableFormat;

const ESCAPED_CHARACTERS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const TIMESTAMP_FORMAT: &str = "%Y-%m-%dT%H:%M:%S%.6fZ";
const TIMESTAMP_NTZ_FORMAT: &str = "%Y-%m-%d %H:%M:%S%.6f";
const MAX_DIRECTORY_NAME_BYTES: usize = 200;

/// Ends the name of a file that Cupel wrote with a verbatim value. In Cupel's other files a timestamp without an
/// offset is from release 0.2.0, and means UTC. Unlike a tag, a name survives every engine's checkpoint.
pub const VERBATIM_FILE_SUFFIX: &str = ".verbatim.parquet";

/// One serialized value for each partition column, in the order of [`TableDescriptor::partition_by`] or of
/// [`TableDescriptor::partition_fields`].
pub type PartitionValues = Vec<Option<String>>;

fn get_raw_text<'a>(file: &'a DataFile, field: &Field) -> Option<&'a str> {
    file.partition_values.get(field.physical_name())?.as_deref()
}

/// Returns the value of `field` in `file`, as an array of length 1.
pub fn parse_value(file: &DataFile, field: &Field) -> Result<ArrayRef> {
    let text = StringArray::from(vec![file.get_partition_text(field)]);
    let options = CastOptions { safe: false, ..CastOptions::default() };
    cast_with_options(&text, &field.ty.to_arrow(FieldNaming::Logical), &options)
        .context(format_args!("partition column `{}`", field.name))
}

/// Returns the canonical serialization of `array[row]`, a value of the partition column `field`.
pub fn serialize_value(array: &dyn Array, row: usize, field: &Field) -> Result<Option<String>> {
    if array.is_null(row) {
        return Ok(None);
    }
    let options = FormatOptions::new()
        .with_timestamp_format(Some(TIMESTAMP_NTZ_FORMAT))
        .with_timestamp_tz_format(Some(TIMESTAMP_FORMAT));
    let format_value = || ArrayFormatter::try_new(array, &options)?.value(row).try_to_string();
    let text = match array.data_type() {
        // Readers take the string's UTF-8 bytes as the value, so no other bytes can be serialized.
        DataType::Binary => match str::from_utf8(array.as_binary::<i32>().value(row)) {
            Ok(text) => text.to_owned(),
            Err(cause) => {
                return Err(Error::invalid(format!(
                    "partition column `{}`: a binary value must be valid UTF-8, but 0x{} has an {cause}",
                    field.name,
                    format_value()?
                )));
            }
        },
        DataType::Float32 | DataType::Float64 => format_value()?.replace("inf", "Infinity"),
        _ => format_value().context(format_args!("partition column `{}`", field.name))?,
    };
    Ok(Some(text).filter(|text| !text.is_empty()))
}

/// Whether engines disagree on the meaning of `text` as a value of type `ty`.
fn is_ambiguous(text: &str, ty: &Type) -> bool {
    // The date has hyphens too, so only the time of day is searched for an offset or a zone name.
    let time_of_day = text.trim().split_once(['T', 't', ' ']).map_or("", |(_, time)| time);
    let has_zone = time_of_day.contains(|character: char| !matches!(character, '0'..='9' | ':' | '.'));
    match ty {
        // Spark reads an empty string where the protocol specifies null.
        _ if text.is_empty() => true,
        Type::Timestamp => !has_zone,
        Type::TimestampNtz => has_zone,
        _ => false,
    }
}

impl DataFile {
    /// Returns the canonical partition values. They are equal for files that Cupel reads as one partition.
    pub fn get_canonical_partition(&self, descriptor: &TableDescriptor) -> Result<PartitionValues> {
        if descriptor.format == TableFormat::Iceberg {
            let values =
                descriptor.partition_fields.iter().map(|field| self.partition_values.get(&field.format_key()).cloned());
            return values.collect::<Option<_>>().ok_or_else(|| {
                Error::invalid(format!(
                    "{} has an earlier partition spec, so its rows may belong to several partitions of the current one",
                    self.path
                ))
            });
        }
        let normalize_value = |&column: &usize| {
            let field = &descriptor.fields[column];
            serialize_value(&parse_value(self, field)?, 0, field)
        };
        descriptor.partition_by.iter().map(normalize_value).collect::<Result<_>>().context(&self.path)
    }

    /// Returns the partition values that a rewrite of this file gets. They are equal for files that can be merged.
    pub fn get_rewritten_partition(&self, descriptor: &TableDescriptor) -> Result<PartitionValues> {
        if descriptor.format == TableFormat::Iceberg {
            // The keys keep the files of different partition specs apart.
            return Ok(self
                .partition_values
                .iter()
                .flat_map(|(key, value)| [Some(key.clone()), value.clone()])
                .collect());
        }
        let mut values = self.get_canonical_partition(descriptor)?;
        if is_own_file(&self.path) && !self.path.ends_with(VERBATIM_FILE_SUFFIX) {
            return Ok(values);
        }
        for (value, &column) in values.iter_mut().zip(&descriptor.partition_by) {
            let field = &descriptor.fields[column];
            if let Some(text) = get_raw_text(self, field).filter(|text| is_ambiguous(text, &field.ty)) {
                *value = Some(text.to_owned());
            }
        }
        Ok(values)
    }
}

/// The ambiguous partition values of the file that is being rewritten.
#[derive(Default, PartialEq)]
pub struct VerbatimValues(Vec<VerbatimValue>);

#[derive(PartialEq)]
struct VerbatimValue {
    /// An index into [`PartitionValues`].
    index: usize,
    canonical: Option<String>,
    verbatim: Option<String>,
}

impl VerbatimValues {
    pub fn from_file(file: &DataFile, descriptor: &TableDescriptor) -> Result<Self> {
        if descriptor.format == TableFormat::Iceberg {
            return Ok(Self::default());
        }
        let pairs =
            file.get_canonical_partition(descriptor)?.into_iter().zip(file.get_rewritten_partition(descriptor)?);
        let values =
            pairs.enumerate().map(|(index, (canonical, verbatim))| VerbatimValue { index, canonical, verbatim });
        Ok(Self(values.filter(|value| value.canonical != value.verbatim).collect()))
    }

    /// Replaces each of the canonical `values` that the rewrite left unchanged. Returns whether it replaced any.
    pub fn restore(&self, values: &mut PartitionValues) -> bool {
        let mut is_replaced = false;
        for value in &self.0 {
            if values[value.index] == value.canonical {
                values[value.index].clone_from(&value.verbatim);
                is_replaced = true;
            }
        }
        is_replaced
    }
}

/// Returns `name=value`, escaped. Readers take the value from the table's metadata, so a long name can be truncated.
pub fn format_directory_name(name: &str, value: Option<&str>) -> String {
    let escaped_name = utf8_percent_encode(name, ESCAPED_CHARACTERS);
    let escaped_value = utf8_percent_encode(value.unwrap_or("__HIVE_DEFAULT_PARTITION__"), ESCAPED_CHARACTERS);
    let mut directory_name = format!("{escaped_name}={escaped_value}");
    directory_name.truncate(MAX_DIRECTORY_NAME_BYTES);
    directory_name
}
