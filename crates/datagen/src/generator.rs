//! Generates the history and the batches of a workload.

use std::ops::Range;

use arrow::array::RecordBatch;
use cupel_common::Result;
use cupel_common::summary::RowCounts;

use crate::columns::{DRIFT_FIELD, PARTITION_COLUMN, list_columns};
use crate::event::{Event, mix_bits};
use crate::record_batch::build_record_batch;
use crate::text::write_event;
use crate::workload::Workload;

/// The rates are met exactly in every cycle of this many lines.
const CYCLE_LENGTH: u64 = 10_000;
/// It is coprime with [`CYCLE_LENGTH`], so each kind of line is spread evenly over a cycle.
const CYCLE_STRIDE: u64 = 6181;
/// The number of lines that are searched for the original of a duplicate.
const MAX_ORIGINAL_CANDIDATES: usize = 64;
/// This prime exceeds the size of any window, so multiplying by it permutes the window: no event is re-sent twice.
const RESEND_MULTIPLIER: u128 = (1 << 61) - 1;
const SKEW_SALT: u64 = 1;
const ORIGINAL_SALT: u64 = 2;
const DRIFT_SALT: u64 = 3;

enum LineKind {
    New,
    Late,
    /// A duplicate of an earlier line of the batch.
    Duplicate,
    /// A duplicate of a stored event, with its index among the batch's re-sent lines.
    Resent(u64),
    Bad,
}

impl Workload {
    /// Returns the stored events with `ordinals`, with the pipeline's columns.
    pub fn generate_history_rows(&self, ordinals: Range<u64>) -> Result<RecordBatch> {
        let events = Vec::from_iter(ordinals.map(|ordinal| Event::new(self, ordinal, false)));
        build_record_batch(&events, list_columns(self.lean).into_iter().map(|(name, _)| name), self.lean)
    }

    pub fn format_csv_header(&self) -> String {
        let mut names = Vec::from_iter(self.list_source_columns());
        if self.drift_rate > 0.0 {
            names.push(DRIFT_FIELD);
        }
        format!("{}\n", names.join(","))
    }

    /// Appends `lines` of a batch to `output` as JSON Lines or CSV, and adds them to `expected_counts`.
    pub fn write_batch_text(
        &self,
        batch_index: u32,
        lines: Range<u64>,
        output: &mut Vec<u8>,
        expected_counts: &mut RowCounts,
    ) {
        for line_index in lines {
            write_event(&self.generate_event(batch_index, line_index, expected_counts), self, output);
        }
    }

    /// Returns `lines` of a batch as typed rows, and adds them to `expected_counts`.
    pub fn generate_batch_rows(
        &self,
        batch_index: u32,
        lines: Range<u64>,
        expected_counts: &mut RowCounts,
    ) -> Result<RecordBatch> {
        let events = Vec::from_iter(lines.map(|index| self.generate_event(batch_index, index, expected_counts)));
        build_record_batch(&events, self.list_source_columns().chain([DRIFT_FIELD]), self.lean)
    }

    /// Returns the declared columns that the source contains.
    fn list_source_columns(&self) -> impl Iterator<Item = &'static str> {
        list_columns(self.lean).into_iter().map(|(name, _)| name).filter(|&name| name != PARTITION_COLUMN)
    }

    /// Each kind of line owns a consecutive range of the ranks in a cycle. Line 0 is always new.
    fn classify_line(&self, line_index: u64) -> LineKind {
        if line_index == 0 {
            return LineKind::New;
        }
        let compute_quota = |rate: f64| (rate * CYCLE_LENGTH as f64).round() as u64;
        let resent_end = compute_quota(self.resent_rate);
        let duplicate_end = resent_end + compute_quota(self.duplicate_rate);
        let bad_end = duplicate_end + compute_quota(self.bad_rate);
        let late_end = bad_end + compute_quota(self.late_rate);
        let rank = CYCLE_LENGTH - 1 - line_index * CYCLE_STRIDE % CYCLE_LENGTH;
        if rank < resent_end {
            let resent_index = line_index / CYCLE_LENGTH * resent_end + rank;
            if resent_index < self.count_resendable_events() { LineKind::Resent(resent_index) } else { LineKind::New }
        } else if rank < duplicate_end {
            LineKind::Duplicate
        } else if rank < bad_end {
            LineKind::Bad
        } else if rank < late_end {
            LineKind::Late
        } else {
            LineKind::New
        }
    }

    /// Returns the number of events in the last `resent_days` of history.
    fn count_resendable_events(&self) -> u64 {
        self.history_row_count - self.get_day_ordinals(self.day_count.saturating_sub(self.resent_days)).start
    }

    fn generate_event(&self, batch_index: u32, line_index: u64, expected_counts: &mut RowCounts) -> Event {
        let batch_offset = u64::from(batch_index) * self.batch_row_count;
        let first_ordinal = self.history_row_count + batch_offset;
        let ordinal = first_ordinal + line_index;
        expected_counts.read += 1;
        let mut event = match self.classify_line(line_index) {
            kind @ (LineKind::New | LineKind::Late) => {
                expected_counts.written += 1;
                Event::new(self, ordinal, matches!(kind, LineKind::Late))
            }
            LineKind::Bad => {
                expected_counts.quarantined += 1;
                Event::new(self, ordinal, false).with_defect(self.format)
            }
            LineKind::Duplicate => {
                expected_counts.duplicates_in_batch += 1;
                Event::new(self, first_ordinal + self.select_original_line(ordinal, line_index), false)
            }
            LineKind::Resent(resent_index) => {
                expected_counts.duplicates_in_history += 1;
                let window_size = u128::from(self.count_resendable_events());
                let age = (u128::from(resent_index + batch_offset) * RESEND_MULTIPLIER % window_size) as u64;
                Event::new(self, self.history_row_count - 1 - age, false)
            }
        };
        event.has_drift_field = self.sample_uniform(ordinal, DRIFT_SALT) < self.drift_rate;
        event
    }

    /// Returns the index of the new line that the line at `line_index` duplicates. Line 0 has the hot key.
    fn select_original_line(&self, ordinal: u64, line_index: u64) -> u64 {
        if self.sample_uniform(ordinal, SKEW_SALT) < self.skew {
            return 0;
        }
        let last_candidate = (self.sample_uniform(ordinal, ORIGINAL_SALT) * line_index as f64) as u64;
        let mut candidates = (0..=last_candidate).rev().take(MAX_ORIGINAL_CANDIDATES);
        candidates.find(|&index| matches!(self.classify_line(index), LineKind::New)).unwrap_or(0)
    }

    /// Returns a pseudorandom number in `0.0..1.0` that depends only on the seed, `ordinal` and `salt`.
    fn sample_uniform(&self, ordinal: u64, salt: u64) -> f64 {
        let mantissa = mix_bits(ordinal, self.seed ^ salt) >> (u64::BITS - f64::MANTISSA_DIGITS);
        mantissa as f64 / (1u64 << f64::MANTISSA_DIGITS) as f64
    }
}
