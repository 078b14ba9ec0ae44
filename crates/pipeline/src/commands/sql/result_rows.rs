//! Sends the rows of a query's result to the client.

use std::fs::File;
use std::io::{Read, Seek, Write};

use arrow::datatypes::Schema;
use arrow::ipc::writer::StreamWriter;
use cupel_common::Result;
use cupel_engine::staging::RowBlock;
use cupel_storage::TempDirectory;

use crate::context::JobContext;

/// A fetch can fail only before anything is sent, so the query can be repeated without sending a row twice.
pub fn send_rows(context: &JobContext, schema: &Schema, blocks: &[RowBlock]) -> Result<()> {
    let staging = context.open_staging()?;
    if context.runner.is_embedded() {
        return send_blocks(context, schema, blocks, |block| block.read_bytes(&staging));
    }
    let directory = TempDirectory::create()?;
    let mut file = File::create_new(directory.path().join("result"))?;
    for block in blocks {
        file.write_all(&block.read_bytes(&staging)?)?;
    }
    context.staging.release_area();
    file.rewind()?;
    send_blocks(context, schema, blocks, |block| {
        let mut bytes = vec![0; block.size() as usize];
        file.read_exact(&mut bytes)?;
        Ok(bytes.into())
    })
}

fn send_blocks(
    context: &JobContext,
    schema: &Schema,
    blocks: &[RowBlock],
    mut read_block: impl FnMut(&RowBlock) -> Result<bytes::Bytes>,
) -> Result<()> {
    // The schema is sent first, since a result without rows still has columns.
    context.listener.on_rows(StreamWriter::try_new(Vec::new(), schema)?.into_inner()?.into())?;
    for block in blocks {
        context.listener.on_rows(read_block(block)?)?;
    }
    Ok(())
}
