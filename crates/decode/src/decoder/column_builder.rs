//! Casts values into one Arrow column.

use std::mem;
use std::ops::Range;

use arrow::array::{ArrayRef, BooleanBufferBuilder};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::DataType;
use cupel_common::schema::{Field, FieldNaming, Type};
use cupel_common::text::truncate;
use cupel_common::value_format::ValueFormat;
use cupel_common::variant::{ParsedVariant, Variant};
use hashbrown::HashSet;
use jiter::{Jiter, JiterError, Peek};

use super::cast_context::{CastContext, Rounding};
use super::column_values::{ColumnValues, list_member_paths, take_buffer};
use super::decoded_batch::TruncatedTimestamp;
use super::landing::is_lossless_cast;
use super::limits::MAX_ELEMENT_BYTES;
use super::rescued_data::Subscript;
use super::value_span::{ValueKind, ValueSpan};
use crate::cast::{self, CastError, NumberStyle};

/// If one of these fails its cast, the error suggests `source.null_values`.
const COMMON_NULL_VALUES: [&str; 7] = ["n/a", "na", "null", "none", "nan", "-", "\\n"];
const MAX_QUOTED_VALUE_LENGTH: usize = 100;
const MALFORMED_JSON: CastError = "but this is not well-formed JSON";
const TOO_MANY_ELEMENTS: CastError = "but the elements of this record would take more than 256 MiB of memory";

/// Every push appends exactly one row, which is null if the cast fails, so that all columns have the same length.
pub struct ColumnBuilder {
    values: ColumnValues,
    /// A zero, and then the end offset of each string, array or map.
    offsets: Vec<i32>,
    children: Vec<ColumnBuilder>,
    null_rows: Vec<u32>,
    row_count: usize,
    field: Field,
    data_type: DataType,
    /// The dotted path of the source field.
    path: String,
    format: ValueFormat,
    has_unrescued_members: bool,
    /// Whether this is a `timestamp` column without a `format`.
    takes_utc_timestamps: bool,
    /// The fixed bytes of one array element or map entry.
    element_bytes: usize,
    rounding: Rounding,
}

enum CastFailure {
    /// The value itself cannot be cast.
    Value(CastError),
    /// A nested value cannot be cast. This is its complete error message.
    Child(String),
}

impl From<CastError> for CastFailure {
    fn from(error: CastError) -> Self {
        Self::Value(error)
    }
}

impl From<JiterError> for CastFailure {
    fn from(_: JiterError) -> Self {
        Self::Value(MALFORMED_JSON)
    }
}

impl ColumnBuilder {
    /// `unrescued_paths` are the dotted paths that are ignored, or that another column reads with `from`. They
    /// are normalized and sorted.
    pub fn new(field: &Field, path: &str, format: &ValueFormat, unrescued_paths: &[String]) -> Self {
        let create_child = |child: &Field| match field.ty {
            Type::Struct(_) => Self::new(child, &format!("{path}.{}", child.name), format, unrescued_paths),
            _ => Self::new(child, path, format, unrescued_paths),
        };
        Self {
            values: ColumnValues::new(&field.ty, path, unrescued_paths),
            offsets: vec![0],
            children: field.ty.children().iter().map(create_child).collect(),
            null_rows: Vec::new(),
            row_count: 0,
            field: field.clone(),
            data_type: field.ty.to_arrow(FieldNaming::Logical),
            path: path.to_owned(),
            format: format.clone(),
            has_unrescued_members: list_member_paths(path, unrescued_paths).next().is_some(),
            takes_utc_timestamps: field.ty == Type::Timestamp && matches!(format, ValueFormat::Standard),
            element_bytes: field.ty.children().iter().map(|child| child.ty.compute_fixed_bytes()).sum(),
            rounding: Rounding::Allow,
        }
    }

    pub fn set_rounding(&mut self, rounding: Rounding) {
        self.rounding = rounding;
        for child in &mut self.children {
            child.set_rounding(rounding);
        }
    }

    pub fn rounding(&self) -> Rounding {
        self.rounding
    }

    pub fn ty(&self) -> &Type {
        &self.field.ty
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn format(&self) -> &ValueFormat {
        &self.format
    }

    /// Returns whether a field inside this column's values is ignored, or is read by another column.
    pub fn has_unrescued_members(&self) -> bool {
        self.has_unrescued_members
    }

    /// Casts and appends `value`, which is a span of `record`. The error is the detail for the DLQ record.
    #[inline(always)]
    pub fn push_value(&mut self, value: ValueSpan, record: &str, context: &mut CastContext) -> Result<(), String> {
        if self.try_push_plain_value(value, record, context) {
            Ok(())
        } else {
            self.push_with_cast(value, record, context)
        }
    }

    /// Appends `value` and returns `true` if it is one of the common values that need no cast and can't fail.
    #[inline(always)]
    pub fn try_push_plain_value(&mut self, value: ValueSpan, record: &str, context: &CastContext) -> bool {
        match (&mut self.values, value.kind) {
            _ if !context.null_values.is_empty() => return false,
            (ColumnValues::String(bytes), ValueKind::Text) => {
                append_range(bytes, record.as_bytes(), value.range());
                self.offsets.push(bytes.len() as i32);
            }
            (ColumnValues::BigInt(values), ValueKind::Number | ValueKind::Text) => {
                let text = value.get_raw_text(record);
                // Landing keeps only canonical integers, as is every JSON integer but one.
                if context.is_landing && (value.kind == ValueKind::Text || text == "-0") {
                    return false;
                }
                let Ok(integer) = text.parse() else { return false };
                values.push(integer);
            }
            (ColumnValues::Double(values), ValueKind::Number) if !context.cells_are_text => {
                let Some(number) = cast::parse_short_double(value.get_raw_text(record)) else { return false };
                values.push(number);
            }
            (ColumnValues::Timestamp(values), ValueKind::Text) if self.takes_utc_timestamps => {
                let Some(micros) = cast::parse_utc_timestamp(&record.as_bytes()[value.range()]) else { return false };
                values.push(micros);
            }
            (_, ValueKind::Null) if self.field.nullable => {
                self.push_null();
                return true;
            }
            _ => return false,
        }
        self.row_count += 1;
        true
    }

    fn push_with_cast(&mut self, value: ValueSpan, record: &str, context: &mut CastContext) -> Result<(), String> {
        let number_style = match value.kind {
            ValueKind::Absent | ValueKind::Null => return self.push_checked_null(),
            ValueKind::Number => NumberStyle::Plain,
            _ => context.number_style,
        };
        let text = value.unescape(record);
        if context.is_landing && !is_lossless_cast(&self.field.ty, value.kind, &text, context.cells_are_text) {
            self.push_null();
            // Landing rescues the value and discards the message.
            return Err(String::new());
        }
        let has_no_padding = matches!(text.as_bytes(), [b'!'..=b'~', .., b'!'..=b'~']);
        let trimmed = if has_no_padding { &text } else { text.trim() };
        let is_string = match self.values {
            ColumnValues::String(_) => true,
            ColumnValues::Variant(_) => return self.push_variant(&text, value.kind, context),
            _ => false,
        };
        let keeps_padding =
            is_string || matches!((&self.values, &self.format), (ColumnValues::Binary(_), ValueFormat::Standard));
        if (trimmed.is_empty() && !is_string) || context.null_values.iter().any(|null_value| null_value == trimmed) {
            return self.push_checked_null();
        }
        let result = self.cast_text(if keeps_padding { &text } else { trimmed }, number_style, context);
        if let Err(failure) = result {
            return Err(self.push_failed_row(failure, &text));
        }
        self.row_count += 1;
        Ok(())
    }

    /// A JSON string stays a string. A CSV cell has no type, so it is a string only if it is not JSON.
    #[inline(never)]
    fn push_variant(&mut self, text: &str, kind: ValueKind, context: &mut CastContext) -> Result<(), String> {
        if context.null_values.iter().any(|null_value| null_value == text.trim()) {
            return self.push_checked_null();
        }
        let is_json = context.cells_are_text || !matches!(kind, ValueKind::Text | ValueKind::EscapedJson);
        let variant = match is_json.then(|| ParsedVariant::parse(text)).flatten() {
            Some(ParsedVariant { value, doubles, .. }) => {
                if let Err(error) = check_doubles(&doubles, self.rounding, context) {
                    return Err(self.push_failed_row(error.into(), text));
                }
                value
            }
            None => Variant::String(text.into()),
        };
        let ColumnValues::Variant(builder) = &mut self.values else { unreachable!("the column is a variant") };
        builder.push(Some(&variant));
        self.row_count += 1;
        Ok(())
    }

    /// Appends a null for `text`, whose cast failed, and returns the error message.
    fn push_failed_row(&mut self, failure: CastFailure, text: &str) -> String {
        // If a struct's member failed, a value was still appended to each of its children.
        if matches!((&failure, &self.values), (CastFailure::Child(_), ColumnValues::Struct(_))) {
            self.null_rows.push(self.row_count as u32);
            self.row_count += 1;
        } else {
            self.push_null();
        }
        match failure {
            CastFailure::Value(error) => self.format_cast_error(text, error),
            CastFailure::Child(message) => message,
        }
    }

    #[cold]
    pub fn format_cast_error(&self, text: &str, error: CastError) -> String {
        let may_mean_null = COMMON_NULL_VALUES.iter().any(|null_value| null_value.eq_ignore_ascii_case(text.trim()));
        let hint = if may_mean_null && self.field.nullable {
            "; if it stands for no value, list it in source.null_values"
        } else {
            ""
        };
        let text = truncate(text, MAX_QUOTED_VALUE_LENGTH);
        format!("{} is \"{text}\": expected {}, {error}{hint}", self.path, self.field.ty)
    }

    /// Appends a null, and returns an error if the field is not nullable.
    #[inline]
    fn push_checked_null(&mut self) -> Result<(), String> {
        self.push_null();
        if self.field.nullable {
            Ok(())
        } else {
            Err(self.format_cast_error("null", "which the table declares NOT NULL"))
        }
    }

    /// Appends the value of `text` to `self.values`. The caller updates `self.row_count`.
    #[inline]
    fn cast_text(&mut self, text: &str, style: NumberStyle, context: &mut CastContext) -> Result<(), CastFailure> {
        match &mut self.values {
            ColumnValues::String(bytes) => {
                match cast::parse_hex_object(text) {
                    Some(decoded) => {
                        bytes.extend(String::from_utf8(decoded).map_err(|_| "but these bytes are not UTF-8")?.bytes())
                    }
                    None => bytes.extend_from_slice(text.as_bytes()),
                }
                self.offsets.push(bytes.len() as i32);
            }
            ColumnValues::Binary(bytes) => {
                bytes.extend(cast::to_binary(text, &self.format)?);
                self.offsets.push(bytes.len() as i32);
            }
            ColumnValues::Boolean(values) => values.push(cast::to_boolean(text)?),
            ColumnValues::TinyInt(values) => values.push(cast::to_integer(text, style)?),
            ColumnValues::SmallInt(values) => values.push(cast::to_integer(text, style)?),
            ColumnValues::Int(values) => values.push(cast::to_integer(text, style)?),
            ColumnValues::BigInt(values) => values.push(cast::to_integer(text, style)?),
            ColumnValues::Float(values) => {
                let value = cast::to_float(text, style)?;
                context.check_rounding(self.rounding, || cast::is_exact_float(text, value))?;
                values.push(value);
            }
            ColumnValues::Double(values) => {
                let value = cast::to_float(text, style)?;
                let is_short = text.len() <= cast::EXACT_DOUBLE_DIGITS;
                context.check_rounding(self.rounding, || is_short || cast::is_exact_float(text, value))?;
                values.push(value);
            }
            ColumnValues::Decimal { values, precision, scale } => {
                let value = cast::to_decimal(text, style, *precision, *scale)?;
                context.check_rounding(self.rounding, || cast::is_exact_decimal(text, style, *scale))?;
                values.push(value);
            }
            ColumnValues::Date(values) => values.push(cast::to_date(text, &self.format)?),
            ColumnValues::Timestamp(values) => {
                let micros = match self.field.ty {
                    Type::TimestampNtz => cast::to_timestamp_ntz(text, &self.format)?,
                    _ => cast::to_timestamp(text, &self.format, context.timezone)?,
                };
                if matches!(self.rounding, Rounding::Reject | Rounding::RescueOriginal) {
                    context.check_rounding(self.rounding, || !cast::is_leap_second(text, micros))?;
                }
                if self.rounding != Rounding::Allow {
                    match cast::parse_sub_microsecond_digits(text, &self.format) {
                        Some(0) => {}
                        Some(nanos) if self.rounding == Rounding::ReportNanos => {
                            context.truncated_timestamps.push(TruncatedTimestamp {
                                row: self.row_count,
                                micros,
                                nanos,
                            });
                        }
                        _ => context.check_rounding(self.rounding, || false)?,
                    }
                }
                values.push(micros);
            }
            // Only a map's key gets here, in a table that another program has declared.
            ColumnValues::Variant(builder) => builder.push(Some(&Variant::String(text.into()))),
            ColumnValues::Array | ColumnValues::Map | ColumnValues::Struct(_) => {
                return self.cast_nested(text, context);
            }
        }
        Ok(())
    }

    /// Parses `text` as JSON, whether it was a nested JSON value, the content of a string, or a CSV cell.
    #[inline(never)]
    fn cast_nested(&mut self, text: &str, context: &mut CastContext) -> Result<(), CastFailure> {
        let mut parser = Jiter::new(text.as_bytes()).with_allow_inf_nan();
        // The remaining children are still cast after one fails. This keeps the first error.
        let mut children_result = Ok(());
        match (&mut self.values, parser.peek()?) {
            (ColumnValues::Struct(resolver), Peek::Object) => {
                if !resolver.resolve_object(text, &mut context.structural_index) {
                    return Err(MALFORMED_JSON.into());
                }
                resolver.rescue_unmatched_fields(text, &mut context.rescued_data);
                for (child, value) in self.children.iter_mut().zip(resolver.iter_values()) {
                    children_result = children_result.and(child.push_value(value, text, context));
                }
                return children_result.map_err(CastFailure::Child);
            }
            (ColumnValues::Array, Peek::Array) => {
                let mut next_element = parser.known_array()?;
                let mut index = 0;
                while let Some(peek) = next_element {
                    self.reserve_element(context)?;
                    let value = ValueSpan::parse_next(&mut parser, peek)?;
                    children_result =
                        children_result.and(self.push_element(Subscript::Index(index), value, text, context));
                    next_element = parser.array_step()?;
                    index += 1;
                }
            }
            (ColumnValues::Map, Peek::Object) => {
                for (key, value) in parse_map_entries(&mut parser)? {
                    self.reserve_element(context)?;
                    // This bypasses `source.null_values`, because a key is never null.
                    let keys = &mut self.children[0];
                    keys.cast_text(&key, NumberStyle::Plain, context)
                        .map_err(|_| "but a key does not have that type")?;
                    keys.row_count += 1;
                    children_result = children_result.and(self.push_element(Subscript::Key(key), value, text, context));
                }
            }
            (ColumnValues::Array, _) => return Err("but this is not a JSON array".into()),
            _ => return Err("but this is not a JSON object".into()),
        }
        parser.finish()?;
        children_result.map_err(CastFailure::Child)?;
        self.offsets.push(self.children[0].row_count as i32);
        Ok(())
    }

    /// Counts one element or entry toward [`MAX_ELEMENT_BYTES`].
    #[inline(always)]
    fn reserve_element(&self, context: &mut CastContext) -> Result<(), CastError> {
        context.element_bytes += self.element_bytes;
        if context.element_bytes > MAX_ELEMENT_BYTES { Err(TOO_MANY_ELEMENTS) } else { Ok(()) }
    }

    /// Appends an array's element or a map's value. Fields that are rescued from it have `subscript` in their path.
    #[inline(always)]
    fn push_element(
        &mut self,
        subscript: Subscript,
        value: ValueSpan,
        text: &str,
        context: &mut CastContext,
    ) -> Result<(), String> {
        let child_index = match subscript {
            Subscript::Index(_) => 0,
            Subscript::Key(_) => 1,
        };
        context.rescued_data.subscripts.push((self.path.len(), subscript));
        let result = self.children[child_index].push_value(value, text, context);
        context.rescued_data.subscripts.pop();
        result
    }

    #[inline]
    pub fn push_null(&mut self) {
        match &mut self.values {
            ColumnValues::String(bytes) | ColumnValues::Binary(bytes) => self.offsets.push(bytes.len() as i32),
            ColumnValues::Boolean(values) => values.push(false),
            ColumnValues::TinyInt(values) => values.push(0),
            ColumnValues::SmallInt(values) => values.push(0),
            ColumnValues::Int(values) | ColumnValues::Date(values) => values.push(0),
            ColumnValues::BigInt(values) | ColumnValues::Timestamp(values) => values.push(0),
            ColumnValues::Float(values) => values.push(0.0),
            ColumnValues::Double(values) => values.push(0.0),
            ColumnValues::Decimal { values, .. } => values.push(0),
            ColumnValues::Variant(builder) => builder.push(None),
            ColumnValues::Array | ColumnValues::Map => self.offsets.push(self.children[0].row_count as i32),
            ColumnValues::Struct(_) => {
                for child in &mut self.children {
                    child.push_null();
                }
            }
        }
        self.null_rows.push(self.row_count as u32);
        self.row_count += 1;
    }

    /// Returns the rows that were pushed since the last call.
    pub fn finish(&mut self) -> ArrayRef {
        let row_count = mem::take(&mut self.row_count);
        let nulls = self.take_nulls(row_count);
        let offsets = OffsetBuffer::new(take_buffer(&mut self.offsets).into());
        self.offsets.push(0);
        let children = self.children.iter_mut().map(Self::finish).collect();
        // SAFETY: each row of a string column appended one whole `str`, or nothing if it is null, and then one offset.
        unsafe { self.values.finish(&self.data_type, offsets, children, nulls) }
    }

    fn take_nulls(&mut self, row_count: usize) -> Option<NullBuffer> {
        if self.null_rows.is_empty() {
            return None;
        }
        let mut validity = BooleanBufferBuilder::new(row_count);
        validity.append_n(row_count, true);
        for row in self.null_rows.drain(..) {
            validity.set_bit(row as usize, false);
        }
        Some(validity.finish().into())
    }
}

/// A copy of a fixed size is one instruction, where that of a variable size is a call with unpredictable branches.
#[inline(always)]
fn append_range(output: &mut Vec<u8>, text: &[u8], range: Range<usize>) {
    let end = output.len() + range.len();
    let remaining = &text[range.start..];
    match (remaining.first_chunk::<16>(), remaining.first_chunk::<64>()) {
        (Some(chunk), _) if range.len() <= chunk.len() => output.extend_from_slice(chunk),
        (_, Some(chunk)) if range.len() <= chunk.len() => output.extend_from_slice(chunk),
        _ => output.extend_from_slice(&text[range]),
    }
    output.truncate(end);
}

/// Applies the checks of a `double` column to [`ParsedVariant::doubles`].
fn check_doubles(doubles: &[(&str, f64)], rounding: Rounding, context: &mut CastContext) -> Result<(), CastError> {
    for &(text, value) in doubles {
        cast::to_float::<f64>(text, NumberStyle::Plain)?;
        context.check_rounding(rounding, || cast::is_exact_float(text, value))?;
    }
    Ok(())
}

/// Returns the members of a JSON object. A map's keys are unique, so only the last of equal keys is kept.
fn parse_map_entries(parser: &mut Jiter<'_>) -> Result<Vec<(String, ValueSpan)>, JiterError> {
    let mut entries = Vec::new();
    let mut next_key = parser.known_object()?.map(str::to_owned);
    while let Some(key) = next_key {
        let peek = parser.peek()?;
        entries.push((key, ValueSpan::parse_next(parser, peek)?));
        next_key = parser.next_key()?.map(str::to_owned);
    }
    let mut seen_keys = HashSet::with_capacity(entries.len());
    // This is in reverse order, so `pop` yields the flags in the order of `entries`.
    let mut is_last_occurrence: Vec<bool> =
        entries.iter().rev().map(|(key, _)| seen_keys.insert(key.as_str())).collect();
    drop(seen_keys);
    entries.retain(|_| is_last_occurrence.pop().unwrap_or(true));
    Ok(entries)
}
