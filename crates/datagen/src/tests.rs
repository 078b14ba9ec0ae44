use cupel_common::config::SourceFormat;
use cupel_common::summary::RowCounts;

use crate::workload::Workload;

/// Benchmark results are comparable across releases only if a seed always generates the same bytes.
#[test]
fn generated_text_is_stable_for_a_seed() {
    for (format, lean, expected_checksum) in [
        (SourceFormat::Jsonl, false, 0xb0e5_e3c6),
        (SourceFormat::Jsonl, true, 0xe2a5_a30a),
        (SourceFormat::Csv, false, 0x4950_10b9),
        (SourceFormat::Csv, true, 0xc749_ef74),
    ] {
        let workload = Workload {
            seed: 7,
            history_row_count: 1000,
            day_count: 4,
            batch_row_count: 12_000,
            date: "2026-06-30".parse().unwrap(),
            late_rate: 0.01,
            skew: 0.2,
            drift_rate: 0.01,
            format,
            lean,
            ..Workload::default()
        };
        let mut text = if format == SourceFormat::Csv { workload.format_csv_header().into_bytes() } else { Vec::new() };
        workload.write_batch_text(1, 0..workload.batch_row_count, &mut text, &mut RowCounts::default());
        assert_eq!(crc32fast::hash(&text), expected_checksum, "{format:?}, lean: {lean}");
    }
}
