//! Prints a query's rows as they arrive, as a table, as CSV, as JSON or as an Arrow stream.

use std::collections::HashSet;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, StringArray};
use arrow::csv::WriterBuilder;
use arrow::datatypes::{Field, Fields};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use console::{Alignment, measure_text_width, pad_str};
use cupel_common::text::{escape_for_display, escape_unprintable, pluralize};
use cupel_common::{Error, Result};
use cupel_decode::decoder::render_row;

use super::cells::{check_printable, escape_csv_cell, format_cells};
use crate::cli::RowFormat;

/// A longer value overflows its column, so that it does not widen every row.
const MAX_COLUMN_WIDTH: usize = 60;
const ASCII_DELETE: u8 = 0x7f;

pub struct RowPrinter {
    format: RowFormat,
    column_names: Vec<String>,
    /// For [`RowFormat::Table`], the widths computed from the first batch. `None` until the header is printed.
    column_widths: Option<Vec<usize>>,
    row_count: u64,
    /// For [`RowFormat::Arrow`], it joins the result's streams into one. Its buffer has the bytes to print next.
    stream_writer: Option<StreamWriter<Vec<u8>>>,
}

impl RowPrinter {
    pub fn new(format: RowFormat) -> Self {
        Self { format, column_names: Vec::new(), column_widths: None, row_count: 0, stream_writer: None }
    }

    /// Prints the batches of an Arrow IPC stream. Returns `Break` if standard output is closed.
    pub fn print_rows(&mut self, ipc_stream: &[u8]) -> Result<ControlFlow<()>> {
        let batches = StreamReader::try_new(ipc_stream, None)?;
        if self.column_names.is_empty() {
            self.column_names = batches.schema().fields().iter().map(|field| field.name().clone()).collect();
            if self.format == RowFormat::Arrow {
                self.stream_writer = Some(StreamWriter::try_new(Vec::new(), &batches.schema())?);
            }
            if self.format == RowFormat::Csv && write_stdout(&format_csv_header(&self.column_names)?)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        for batch in batches {
            let batch = batch?;
            if write_stdout(&self.format_batch(&batch)?)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
            self.row_count += batch.num_rows() as u64;
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Ends the output. A closed standard output is not an error.
    pub fn print_footer(self) -> Result<()> {
        let footer = match self.format {
            RowFormat::Json if self.row_count == 0 => "[]\n".to_owned(),
            RowFormat::Json => "]\n".to_owned(),
            RowFormat::Table if self.column_widths.is_none() => {
                let header = escape_for_display(&self.column_names.join("  "));
                format!("{header}\n({})\n", pluralize(self.row_count, "row"))
            }
            RowFormat::Table => format!("({})\n", pluralize(self.row_count, "row")),
            RowFormat::Csv | RowFormat::Arrow => String::new(),
        };
        if let Some(writer) = self.stream_writer {
            return write_stdout(&writer.into_inner()?).map(drop);
        }
        write_stdout(footer.as_bytes()).map(drop)
    }

    fn format_batch(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        if let Some(writer) = &mut self.stream_writer {
            writer.write(batch)?;
            return Ok(std::mem::take(writer.get_mut()));
        }
        for (column_name, column) in self.column_names.iter().zip(batch.columns()) {
            check_printable(column_name, column)?;
        }
        match self.format {
            RowFormat::Json => Ok(self.format_json_rows(batch)),
            RowFormat::Table => self.format_table_rows(batch),
            RowFormat::Csv | RowFormat::Arrow => format_csv_rows(batch),
        }
    }

    fn format_json_rows(&self, batch: &RecordBatch) -> Vec<u8> {
        let fields = rename_duplicate_fields(batch.schema_ref().fields());
        let mut output = Vec::new();
        let mut row_json = Vec::new();
        for row_index in 0..batch.num_rows() {
            let is_first_row = self.row_count == 0 && row_index == 0;
            output.extend_from_slice(if is_first_row { b"[" } else { b",\n" });
            row_json.clear();
            render_row(&fields, batch.columns(), row_index, &mut row_json);
            if row_json.iter().all(|&byte| byte < ASCII_DELETE) {
                output.extend_from_slice(&row_json);
            } else {
                output.extend(escape_unprintable(&String::from_utf8_lossy(&row_json)).bytes());
            }
        }
        output
    }

    fn format_table_rows(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        let mut columns: Vec<Vec<String>> = batch.columns().iter().map(format_table_cells).collect::<Result<_>>()?;
        let widths = self.column_widths.get_or_insert_with(|| insert_header_cells(&mut columns, &self.column_names));
        let mut output = String::new();
        for row_index in 0..columns.first().map_or(0, Vec::len) {
            for (column_index, cells) in columns.iter().enumerate() {
                let is_numeric = batch.column(column_index).data_type().is_numeric();
                let alignment = if is_numeric { Alignment::Right } else { Alignment::Left };
                output.push_str(&pad_str(&cells[row_index], widths[column_index], alignment, None));
                output.push_str("  ");
            }
            output.truncate(output.trim_end_matches(' ').len());
            output.push('\n');
        }
        Ok(output.into_bytes())
    }
}

/// Returns `Break` if the reader has closed the pipe.
fn write_stdout(bytes: &[u8]) -> Result<ControlFlow<()>> {
    match io::stdout().lock().write_all(bytes) {
        Ok(()) => Ok(ControlFlow::Continue(())),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(ControlFlow::Break(())),
        Err(error) => Err(Error::failed(format!("can't write the rows to standard output: {error}"))),
    }
}

/// Appends `:` and the column number to each repeated name. A JSON parser would keep only one of two equal keys.
fn rename_duplicate_fields(fields: &Fields) -> Fields {
    let mut seen_names = HashSet::new();
    let mut unique_fields = Vec::new();
    for (index, field) in fields.iter().enumerate() {
        let name = field.name();
        let unique_name = if seen_names.insert(name) { name.clone() } else { format!("{name}:{}", index + 1) };
        unique_fields.push(Field::clone(field).with_name(unique_name));
    }
    unique_fields.into()
}

fn format_table_cells(column: &ArrayRef) -> Result<Vec<String>> {
    Ok(format_cells(column)?.iter().map(|cell| escape_for_display(cell.as_deref().unwrap_or("NULL"))).collect())
}

/// Inserts the name and a horizontal line at the top of each of `columns`. Returns the columns' widths.
fn insert_header_cells(columns: &mut [Vec<String>], column_names: &[String]) -> Vec<usize> {
    let mut widths = Vec::new();
    for (cells, column_name) in columns.iter_mut().zip(column_names) {
        cells.insert(0, escape_for_display(column_name));
        let width = cells.iter().map(|cell| measure_text_width(cell)).max().unwrap_or(0).min(MAX_COLUMN_WIDTH);
        cells.insert(1, "─".repeat(width));
        widths.push(width);
    }
    widths
}

fn format_csv_header(column_names: &[String]) -> Result<Vec<u8>> {
    let build_column = |name: &String| -> ArrayRef { Arc::new(StringArray::from(vec![escape_csv_cell(name.clone())])) };
    encode_csv(column_names.iter().map(build_column).collect())
}

fn format_csv_rows(batch: &RecordBatch) -> Result<Vec<u8>> {
    let mut columns = Vec::new();
    for column in batch.columns() {
        if column.data_type().is_numeric() {
            columns.push(column.clone());
        } else {
            let cells = format_cells(column)?.into_iter().map(|cell| cell.map(escape_csv_cell));
            columns.push(Arc::new(StringArray::from_iter(cells)));
        }
    }
    encode_csv(columns)
}

fn encode_csv(columns: Vec<ArrayRef>) -> Result<Vec<u8>> {
    let batch = RecordBatch::try_from_iter(columns.into_iter().map(|column| ("", column)))?;
    let mut writer = WriterBuilder::new().with_header(false).build(Vec::new());
    writer.write(&batch)?;
    Ok(writer.into_inner())
}
