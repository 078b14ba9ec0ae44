//! Formats the results of `cupel offsets`.

use console::style;
use cupel_common::summary::{OffsetReset, PartitionOffsets};

pub fn format_offsets(partitions: &[PartitionOffsets]) -> String {
    let format_partition = |offsets: &PartitionOffsets| {
        let values = [offsets.committed, Some(offsets.earliest), Some(offsets.latest), Some(offsets.lag)];
        format_row(offsets.partition, &values.map(format_offset), &offsets.topic)
    };
    format_table(&["committed", "earliest", "latest", "lag"], partitions.iter().map(format_partition))
}

pub fn format_offset_resets(resets: &[OffsetReset]) -> String {
    let format_reset = |reset: &OffsetReset| {
        format_row(reset.partition, &[reset.from, Some(reset.to)].map(format_offset), &reset.topic)
    };
    format_table(&["from", "to"], resets.iter().map(format_reset))
}

fn format_table(column_names: &[&str], rows: impl Iterator<Item = String>) -> String {
    let header = style(format_row("partition", column_names, "topic")).dim().to_string();
    Vec::from_iter([header].into_iter().chain(rows)).join("\n")
}

fn format_row(partition: impl std::fmt::Display, cells: &[impl std::fmt::Display], topic: &str) -> String {
    let cells: String = cells.iter().map(|cell| format!("  {cell:>13}")).collect();
    format!("{partition:>9}{cells}  {topic}")
}

fn format_offset(offset: Option<u64>) -> String {
    offset.map_or_else(|| "none".to_owned(), |offset| offset.to_string())
}
