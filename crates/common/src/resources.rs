//! The resource limits of a stage, and the division of its input into tasks.

use std::ops::Range;

#[derive(Clone, Copy)]
pub struct ResourceLimits {
    pub core_count: usize,
    pub task_memory_bytes: u64,
    pub filter_memory_bytes: u64,
    /// The minimum input size that justifies an additional task. It is at least 1.
    pub min_task_bytes: u64,
}

impl ResourceLimits {
    /// Returns the task count for `total_bytes`, with at most `max_task_bytes` per task. A count above the core count
    /// is rounded up to a multiple of it, so that no core is idle in the last round.
    pub fn compute_task_count(&self, total_bytes: u64, max_task_bytes: u64) -> usize {
        let required_count = total_bytes.div_ceil(max_task_bytes.max(1)) as usize;
        let useful_count = self.core_count.min((total_bytes / self.min_task_bytes) as usize);
        let task_count = required_count.max(useful_count).max(1);
        if task_count > self.core_count { task_count.next_multiple_of(self.core_count) } else { task_count }
    }

    /// Divides items with `sizes` into consecutive ranges of about equal size, one for each task.
    pub fn bin_pack(&self, sizes: &[u64], max_task_bytes: u64) -> Vec<Range<usize>> {
        let total_bytes: u64 = sizes.iter().sum();
        let task_count = self.compute_task_count(total_bytes, max_task_bytes) as u128;
        let mut ranges = Vec::<Range<usize>>::new();
        let mut packed_bytes = 0;
        let mut last_task_index = None;
        for (index, &size) in sizes.iter().enumerate() {
            let task_index = u128::from(packed_bytes + size / 2) * task_count / u128::from(total_bytes + 1);
            packed_bytes += size;
            match ranges.last_mut() {
                Some(range) if last_task_index == Some(task_index) => range.end += 1,
                _ => ranges.push(index..index + 1),
            }
            last_task_index = Some(task_index);
        }
        ranges
    }
}
