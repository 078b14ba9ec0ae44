//! Size-tiered compaction. A file is merged only with files of a similar size, so each row is rewritten a few times
//! however many small commits follow it, and a partition has a bounded number of small files.

use std::collections::BTreeMap;

use cupel_table::DataFile;

/// A tier is merged when it has this many files. It is also the ratio between the sizes of adjacent tiers.
const TIER_FILE_COUNT: usize = 8;
/// The files that are smaller than those of this many tiers form one last tier.
const TIER_COUNT: u32 = 5;

/// Returns the files of each tier that is due. `compute_fill_ratio` gives a file's fraction of the target size.
pub fn list_full_tiers(files: Vec<DataFile>, compute_fill_ratio: impl Fn(&DataFile) -> f64) -> Vec<Vec<DataFile>> {
    let mut files_by_tier = BTreeMap::<u32, Vec<DataFile>>::new();
    for file in files {
        let tier = compute_fill_ratio(&file).recip().log(TIER_FILE_COUNT as f64) as u32;
        files_by_tier.entry(tier.min(TIER_COUNT)).or_default().push(file);
    }
    files_by_tier.into_values().filter(|files| files.len() >= TIER_FILE_COUNT).collect()
}
