//! The columns of the generated table.

pub const PARTITION_COLUMN: &str = "event_date";
/// The source field that the pipeline doesn't declare.
pub const DRIFT_FIELD: &str = "campaign";
pub const DRIFT_VALUE: &str = "spring";

/// Returns each column's name and its other attributes in the pipeline file.
pub fn list_columns(is_lean: bool) -> Vec<(&'static str, &'static str)> {
    let mut columns = vec![
        ("event_id", "type: string"),
        ("user_id", "type: bigint"),
        ("event_type", "type: string"),
        ("event_ts", "type: timestamp, required: true"),
        ("amount", "type: double"),
    ];
    if !is_lean {
        columns.extend(["session_id", "page_url", "device_type", "country_code"].map(|name| (name, "type: string")));
    }
    columns.push((PARTITION_COLUMN, "type: date, expr: CAST(event_ts AS DATE)"));
    columns
}
