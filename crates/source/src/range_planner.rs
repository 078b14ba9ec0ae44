//! Divides inputs that are ranges of bytes among tasks.

use std::collections::BTreeMap;
use std::ops::Range;

use cupel_common::resources::ResourceLimits;

const MAX_TASK_BYTES: u64 = 128 << 20;
/// A smaller input is sampled only from its start.
const MIN_SAMPLE_DISTANCE_BYTES: u64 = 4 << 20;
/// About how many bytes of text one byte of compressed or columnar input stands for.
pub const COMPRESSED_EXPANSION: u64 = 6;

pub struct InputRange {
    pub bytes: Range<u64>,
    /// 1 or [`COMPRESSED_EXPANSION`].
    pub expansion: u64,
    pub is_splittable: bool,
    pub is_local: bool,
}

impl InputRange {
    pub fn size(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    pub fn decoded_size(&self) -> u64 {
        self.size() * self.expansion
    }
}

/// Some bytes of the input at `input_index`.
pub struct PlannedRange {
    pub input_index: usize,
    pub bytes: Range<u64>,
}

/// Packs small inputs and splits large ones, so that the tasks have equal sizes and follow the order of `inputs`.
pub fn plan_task_ranges(inputs: &[InputRange], limits: &ResourceLimits) -> Vec<Vec<PlannedRange>> {
    let get_open_cost = |input: &InputRange| limits.min_task_bytes / if input.is_local { 16 } else { 1 };
    let total_cost: u64 = inputs.iter().map(|input| input.decoded_size() + get_open_cost(input)).sum();
    let task_cost = total_cost.div_ceil(limits.compute_task_count(total_cost, MAX_TASK_BYTES) as u64).max(1);

    let mut tasks = BTreeMap::<u64, Vec<PlannedRange>>::new();
    let mut planned_cost = 0;
    for (input_index, input) in inputs.iter().enumerate() {
        planned_cost += get_open_cost(input);
        // A smaller range is not worth another request.
        let min_length = task_cost / 32 / input.expansion;
        let mut start = input.bytes.start;
        loop {
            let mut capacity = (task_cost - planned_cost % task_cost).div_ceil(input.expansion);
            if capacity < min_length {
                capacity += task_cost / input.expansion;
            }
            let remaining = input.bytes.end - start;
            let length = if input.is_splittable && remaining > capacity + min_length { capacity } else { remaining };
            let middle_cost = (planned_cost + length * input.expansion / 2).min(total_cost.saturating_sub(1));
            let range = PlannedRange { input_index, bytes: start..start + length };
            tasks.entry(middle_cost / task_cost).or_default().push(range);
            start += length;
            planned_cost += length * input.expansion;
            if start == input.bytes.end {
                break;
            }
        }
    }
    tasks.into_values().collect()
}

/// Returns up to `max_count` ranges. They include the first and the last input, since a schema changes over time.
pub fn plan_sample_ranges(inputs: &[InputRange], max_count: usize) -> Vec<PlannedRange> {
    let input_count = inputs.len().min(max_count);
    let mut ranges = Vec::new();
    for input_index in (0..input_count).map(|index| index * (inputs.len() - 1) / (input_count - 1).max(1)) {
        let input = &inputs[input_index];
        let max_range_count = if input.is_splittable { (max_count / input_count) as u64 } else { 1 };
        let range_count = (input.size() / MIN_SAMPLE_DISTANCE_BYTES).clamp(1, max_range_count);
        let get_start = |index| input.bytes.start + input.size() * index / range_count;
        let to_range = |index| PlannedRange { input_index, bytes: get_start(index)..get_start(index + 1) };
        ranges.extend((0..range_count).map(to_range));
    }
    ranges
}
