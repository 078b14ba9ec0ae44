//! Decodes records into Arrow columns in one pass.
//!
//! Every record becomes exactly one row. The row of a malformed record holds nulls, and a [`DecodeError`] gives the
//! cause. A malformed record therefore affects no other, and a row index always identifies a raw record.
//!
//! | Step | Modules |
//! |---|---|
//! | Decompress, transcode and buffer a text | `text_file`, `compression`, `transcode`, `window`, `split_reader` |
//! | Find record boundaries | `frame`, `json_lines`, `json_envelope`, `json_framer`, `json_recovery`, `csv_splitter` |
//! | Detect a CSV's dialect | `csv_header`, `csv_sniffer`, `csv_layout`, `csv_detection` |
//! | Map a record's fields to columns | `json_record`, `csv_record`, `field_resolver`, `rescued_data` |
//! | Cast values | `record_decoder`, `column_builder`, `column_values` |
//! | Decode input that already has types | `typed_batch`, `array_conversion`, `table_rows` |

mod append_detector;
mod array_conversion;
mod cast_context;
mod column_builder;
mod column_values;
mod compression;
mod csv_detection;
mod csv_dialect;
mod csv_header;
mod csv_layout;
mod csv_record;
mod csv_sniffer;
mod csv_splitter;
mod decoded_batch;
mod field_mapping;
mod field_resolver;
mod frame;
mod json_envelope;
mod json_fragment;
mod json_framer;
mod json_lines;
mod json_lookahead;
mod json_nesting;
mod json_record;
mod json_recovery;
mod json_tokens;
mod key_prefix_cache;
mod landing;
mod limits;
mod non_finite;
mod preamble;
mod raw_records;
mod record_decoder;
mod render;
mod replay;
mod rescued_data;
mod single_records;
mod split;
mod split_reader;
mod structural_index;
mod table_rows;
mod text_block;
mod text_file;
mod transcode;
mod typed_batch;
mod value_span;
mod window;

pub use append_detector::{AppendDetector, RowDigest};
pub use cast_context::Rounding;
pub use compression::{Reader, strip_compression_extension};
pub use csv_detection::DetectedDialect;
pub use decoded_batch::{DecodeError, DecodeErrorKind, DecodedBatch, TruncatedTimestamp};
pub use landing::CorruptRecord;
pub use limits::{MAX_DEPTH, MAX_RECORD_BYTES};
pub use raw_records::{RawRecords, get_undecodable_bytes};
pub use record_decoder::Decoder;
pub use render::{render_row, render_value};
pub(crate) use render::{write_binary, write_hex_object};
pub use rescued_data::{MAX_NEW_FIELDS, add_new_field, sort_rescued_fields};
pub use single_records::cast_texts;
pub use split::{RecordSink, SplitCoverage, SplitRange};
pub use text_file::TextFile;
pub use typed_batch::TypedRows;

#[cfg(test)]
mod memory_tests;
#[cfg(test)]
mod tests;
