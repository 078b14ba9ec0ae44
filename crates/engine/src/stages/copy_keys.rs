//! Copies the keys of other writers' data files into the key index.

use std::ops::ControlFlow;

use cupel_common::Result;
use cupel_dedup::key_copy::KeyCopyWriter;
use cupel_table::DataFile;
use cupel_table::parquet::DataFileReader;
use serde::{Deserialize, Serialize};

use crate::key_index::TableKey;
use crate::stage::{Stage, TaskContext};

#[derive(Serialize, Deserialize)]
pub struct CopyKeysStage {
    pub key: TableKey,
}

impl Stage for CopyKeysStage {
    const NAME: &str = "copy_keys";
    type Task = Vec<DataFile>;
    type Output = ();

    fn run(&self, files: Vec<DataFile>, context: &TaskContext<'_>) -> Result<()> {
        let reader = DataFileReader::new(context.storage, &self.key.descriptor, self.key.columns.list_indexes());
        let key_columns = self.key.columns.project();
        for file in reader.read_ahead(&files) {
            let file = file?;
            let mut writer = None;
            reader.read_stored_rows(file, |batch| {
                let keys = key_columns.encode_keys(&batch);
                let writer = match &mut writer {
                    Some(writer) => writer,
                    None => {
                        let output = context.storage.create(&self.key.get_key_copy_url(file))?;
                        writer.insert(KeyCopyWriter::new(output, self.key.compute_index_identity(file), &keys)?)
                    }
                };
                writer.push(&keys)?;
                Ok(if writer.stores_keys() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
            })?;
            if let Some(writer) = writer {
                writer.finish()?.finish()?;
            }
            context.services.report_progress(file.size, 0);
        }
        Ok(())
    }
}
