//! Formats the values of a query's result as text.

use std::io::{self, IsTerminal};
use std::sync::LazyLock;

use arrow::array::{Array, ArrayData, ArrayRef};
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use cupel_common::text::escape_for_display;
use cupel_common::{Error, Result, catch_panic};
use cupel_decode::decoder::render_value;

/// A spreadsheet evaluates a cell that starts with one of these as a formula.
const FORMULA_PREFIXES: [char; 7] = ['=', '+', '-', '@', '\t', '\r', '\n'];

static IS_STDOUT_TERMINAL: LazyLock<bool> = LazyLock::new(|| io::stdout().is_terminal());

/// Returns each value of `column` as text, or `None` for a null. A nested value is formatted as JSON.
pub fn format_cells(column: &ArrayRef) -> Result<Vec<Option<String>>> {
    let formatter = ArrayFormatter::try_new(column, &FormatOptions::new())?;
    let nulls = column.logical_nulls();
    let format_cell = |row_index| {
        if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row_index)) {
            Ok(None)
        } else if column.data_type().is_nested() {
            let mut json = Vec::new();
            render_value(column, row_index, &mut json);
            Ok(Some(String::from_utf8_lossy(&json).into_owned()))
        } else {
            Ok(Some(formatter.value(row_index).try_to_string()?))
        }
    };
    (0..column.len()).map(format_cell).collect()
}

/// Prefixes an apostrophe if a spreadsheet would evaluate `text`. On a terminal, also escapes control characters.
pub fn escape_csv_cell(mut text: String) -> String {
    if text.trim_start_matches(' ').starts_with(FORMULA_PREFIXES) {
        text.insert(0, '\'');
    }
    if *IS_STDOUT_TERMINAL { escape_for_display(&text) } else { text }
}

/// Fails if `column` has a date or time that can't be formatted. Arrow would print its error message as the value.
pub fn check_printable(column_name: &str, column: &ArrayRef) -> Result<()> {
    if !has_temporal_type(&column.to_data()) {
        return Ok(());
    }
    let format_values = || -> Result<(), ArrowError> {
        let formatter = ArrayFormatter::try_new(column, &FormatOptions::new().with_display_error(false))?;
        let is_duration = matches!(column.data_type(), DataType::Duration(_));
        let mut text = String::new();
        for row_index in 0..column.len() {
            text.clear();
            formatter.value(row_index).write(&mut text)?;
            if is_duration && text == "<invalid>" {
                return Err(ArrowError::CastError("the duration is out of range".to_owned()));
            }
        }
        Ok(())
    };
    match catch_panic(format_values) {
        Some(Ok(())) => Ok(()),
        _ => Err(Error::invalid(format!(
            "the column `{column_name}` has a value of the type {} that is out of range for printing",
            column.data_type()
        ))),
    }
}

fn has_temporal_type(data: &ArrayData) -> bool {
    data.data_type().is_temporal() || data.child_data().iter().any(has_temporal_type)
}
