//! Tells a CSV's header from its titles and its data, by comparing a row's cells with the columns below them.

use std::ops::RangeInclusive;

use super::csv_sniffer::{SniffedRow, find_modal_cell_count};

/// The number of leading rows that can be titles or key-value pairs.
const MAX_PREAMBLE_ROWS: usize = 50;
/// The cell count of a row such as `Currency,EUR`.
const KEY_VALUE_CELL_COUNT: usize = 2;
/// A column has a kind if this percentage of its values do.
const MIN_KIND_PERCENT: usize = 90;
const PLAUSIBLE_YEARS: RangeInclusive<u32> = 1800..=2200;
const NULL_LITERALS: [&str; 7] = ["", "na", "n/a", "null", "none", "nan", "\\n"];

#[derive(Clone, Copy, PartialEq)]
enum CellKind {
    Null,
    Year,
    /// A date or a time.
    Temporal,
    /// Any other number, or a boolean.
    Scalar,
    Text,
}

impl CellKind {
    fn from_cell(cell: &[u8]) -> Self {
        let is_any_of = |literals: &[&str]| literals.iter().any(|text| text.as_bytes().eq_ignore_ascii_case(cell));
        let has_digit = cell.iter().any(u8::is_ascii_digit);
        let consists_of = |symbols: &[u8]| cell.iter().all(|byte| byte.is_ascii_digit() || symbols.contains(byte));
        let text = str::from_utf8(cell).unwrap_or_default();
        if is_any_of(&NULL_LITERALS) {
            Self::Null
        } else if cell.len() == 4 && text.parse().is_ok_and(|year| PLAUSIBLE_YEARS.contains(&year)) {
            Self::Year
        } else if is_any_of(&["true", "false"]) || (has_digit && (consists_of(b".,$%") || text.parse::<f64>().is_ok()))
        {
            Self::Scalar
        } else if cell[0].is_ascii_digit() && consists_of(b"-/:.+ TZ") {
            Self::Temporal
        } else {
            Self::Text
        }
    }

    fn is_typed(self) -> bool {
        !matches!(self, Self::Null | Self::Text)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum RowRole {
    Header,
    Data,
    /// The row and the rest are all text.
    Undecidable,
}

/// What one cell suggests about its row.
#[derive(Clone, Copy, PartialEq)]
enum Evidence {
    /// Text above numbers or dates.
    Name,
    /// A year or a date above other numbers, as in a pivot table.
    Period,
    Value,
}

fn evaluate_cell(cell: &[u8], column: &[&[u8]]) -> Option<Evidence> {
    let kind = CellKind::from_cell(cell);
    let mut kinds = Vec::from_iter(column.iter().map(|value| CellKind::from_cell(value)));
    kinds.retain(|&other| other != CellKind::Null);
    let is_dominant = |count: usize| count > 0 && 100 * count >= MIN_KIND_PERCENT * kinds.len();
    let is_column_typed = is_dominant(kinds.iter().filter(|other| other.is_typed()).count());
    let has_same_kind = is_dominant(kinds.iter().filter(|&&other| other == kind).count());
    match kind {
        CellKind::Null => None,
        CellKind::Text if is_column_typed => Some(Evidence::Name),
        CellKind::Text => {
            let is_address = str::from_utf8(cell).is_ok_and(|text| text.contains("://") || is_email_address(text));
            (is_address || column.contains(&cell)).then_some(Evidence::Value)
        }
        CellKind::Year | CellKind::Temporal if !has_same_kind => Some(Evidence::Period),
        _ => Some(Evidence::Value),
    }
}

fn is_email_address(text: &str) -> bool {
    text.split_once('@').is_some_and(|(user, domain)| !user.is_empty() && domain.contains('.') && !text.contains(' '))
}

/// Classifies `row` by comparing it with those of `others` that have its cell count.
pub fn classify_row(row: &SniffedRow<'_>, others: &[SniffedRow<'_>]) -> RowRole {
    // Concatenated files repeat their header.
    let is_comparable = |other: &&SniffedRow<'_>| {
        !other.is_comment && 2 * other.cells.len() > row.count_used_cells() && other.cells != row.cells
    };
    let others = Vec::from_iter(others.iter().filter(is_comparable));
    let list_values = |index: usize| Vec::from_iter(others.iter().filter_map(|other| other.cells.get(index).copied()));
    let evidence =
        Vec::from_iter(row.cells.iter().zip(0..).map(|(cell, index)| evaluate_cell(cell, &list_values(index))));
    let count = |expected| evidence.iter().filter(|&&actual| actual == Some(expected)).count();
    // A data frame's index column has no name.
    let has_unnamed_index = row.cells[0].is_empty()
        && !others.is_empty()
        && others.iter().all(|other| !other.cells[0].is_empty())
        && row.cells[1..].iter().all(|cell| !cell.is_empty());
    let starts_with_value = CellKind::from_cell(row.cells[0]).is_typed();
    match (count(Evidence::Name), count(Evidence::Period), count(Evidence::Value)) {
        _ if has_unnamed_index => RowRole::Header,
        (name_count @ 1.., _, value_count) if !starts_with_value || name_count > value_count => RowRole::Header,
        (_, 1.., 0) if !starts_with_value => RowRole::Header,
        (0, 0, 0) => RowRole::Undecidable,
        _ => RowRole::Data,
    }
}

/// Returns the index in `rows` of the table's first row, and its role. The rows before it are titles, comments or
/// key-value pairs.
pub fn find_table_start(rows: &[SniffedRow<'_>]) -> Option<(usize, RowRole)> {
    let block_start = count_key_value_rows(rows);
    let block = &rows[block_start..];
    let (cell_count, _) = find_modal_cell_count(block);
    let regular_rows = block.iter().filter(|row| row.cells.len() == cell_count);
    let used_count = regular_rows.map(SniffedRow::count_used_cells).max()?;
    let fits_table = |row: &SniffedRow<'_>| {
        let name_count =
            row.cells.iter().filter(|cell| !cell.is_empty()).count() + usize::from(row.cells[0].is_empty());
        // A header can have more cells than most rows, but so can a sentence.
        let is_sentence = row.count_used_cells() > cell_count && row.has_initial_space;
        row.cells.len() >= used_count && !is_sentence && 2 * name_count > used_count
    };
    let classify = |index: usize| classify_row(&rows[index], &rows[index + 1..]);
    let Some(mut index) = (block_start..rows.len()).find(|&index| !rows[index].is_comment && fits_table(&rows[index]))
    else {
        return rows.iter().rposition(fits_table).map(|index| (index, classify(index)));
    };
    while index < MAX_PREAMBLE_ROWS
        && let Some(next) = rows.get(index + 1)
        && is_title_of(&rows[index], next)
        && is_conclusive_header(next, &rows[index + 2..])
    {
        index += 1;
    }
    let role = classify(index);
    // The header may start like a comment, as in `#,Name`, or be written as one above numbers.
    if let Some(previous) = index.checked_sub(1).map(|index| &rows[index])
        && previous.is_comment
        && previous.cells.len() == cell_count
        && role != RowRole::Header
        && (role == RowRole::Data || !previous.cells[0].starts_with(b"# "))
        && previous.cells.iter().all(|cell| !CellKind::from_cell(cell).is_typed())
    {
        return Some((index - 1, RowRole::Header));
    }
    Some((index, role))
}

/// Returns whether `row` has only names, and at least one of them is above numbers or dates.
fn is_conclusive_header(row: &SniffedRow<'_>, rows_below: &[SniffedRow<'_>]) -> bool {
    let names = &row.cells[..row.count_used_cells()];
    names.iter().all(|cell| CellKind::from_cell(cell) == CellKind::Text)
        && classify_row(row, rows_below) == RowRole::Header
}

/// Returns whether `row` looks like a title or a key-value pair above `next`, although it has enough cells for a header.
fn is_title_of(row: &SniffedRow<'_>, next: &SniffedRow<'_>) -> bool {
    next.follows_blank_line
        || (row.has_initial_space && !next.has_initial_space)
        || row.count_used_cells() != next.count_used_cells()
        || row.cells.iter().any(|cell| cell.ends_with(b":") || CellKind::from_cell(cell).is_typed())
}

/// Returns the number of leading rows that are key-value pairs, which can outnumber the rows of the table below them.
fn count_key_value_rows(rows: &[SniffedRow<'_>]) -> usize {
    let is_pair = |row: &&SniffedRow<'_>| {
        row.count_used_cells() <= KEY_VALUE_CELL_COUNT && !CellKind::from_cell(row.cells[0]).is_typed()
    };
    let pair_count = rows.iter().take(MAX_PREAMBLE_ROWS).take_while(is_pair).count();
    let starts_table = |&index: &usize| {
        let [first, rest @ ..] = &rows[index..] else { return false };
        let is_wider = first.count_used_cells() > KEY_VALUE_CELL_COUNT
            && !rest.is_empty()
            && find_modal_cell_count(rest).0 == first.cells.len()
            && classify_row(first, rest) != RowRole::Data;
        is_wider
            || (first.follows_blank_line
                && is_conclusive_header(first, rest)
                && classify_row(&rows[0], &rows[1..index]) != RowRole::Header)
    };
    (1..=pair_count).find(starts_table).unwrap_or(0)
}
