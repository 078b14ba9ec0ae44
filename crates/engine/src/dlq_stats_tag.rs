//! The tag that stores the record counts of a DLQ data file in the table's metadata.

use arrow::array::RecordBatch;
use cupel_common::Result;
use cupel_common::dlq::{DlqGroupCount, DlqStatsCollector};
use cupel_table::parquet::FileWriteListener;
use cupel_table::{DataFile, is_own_file};

const TAG_NAME: &str = "cupel.letters.v1";
/// A file with more groups is not tagged, which limits the size of the table's metadata.
pub const MAX_TAGGED_GROUPS: usize = 200;

/// Returns the counts in the tag of `file`, or `None` if the tag is missing, malformed or possibly stale.
pub fn read_tagged_groups(file: &DataFile) -> Option<Vec<DlqGroupCount>> {
    let tag = file.tags.get(TAG_NAME)?.as_deref()?;
    // Other engines keep a file's tags when they delete rows from it, and copy them to the files that they rewrite.
    if file.deleted_rows.is_some() || !is_own_file(&file.path) {
        return None;
    }
    serde_json::from_str(tag).ok()
}

/// Counts the records of a DLQ data file while it is written, and tags the file with the counts.
#[derive(Default)]
pub struct DlqStatsListener(DlqStatsCollector);

impl FileWriteListener for DlqStatsListener {
    fn write(&mut self, dlq_records: &RecordBatch) -> Result<()> {
        self.0.add(dlq_records);
        Ok(())
    }

    fn finish(self: Box<Self>, file: &mut DataFile) -> Result<()> {
        let groups = self.0.into_groups();
        if groups.len() <= MAX_TAGGED_GROUPS {
            file.tags.insert(TAG_NAME.to_owned(), Some(serde_json::to_string(&groups)?));
        }
        Ok(())
    }
}
