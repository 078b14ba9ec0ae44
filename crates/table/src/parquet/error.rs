//! Converts the errors of the Parquet library.

use cupel_common::Error;
use parquet::errors::ParquetError;

pub fn map_parquet_error(error: ParquetError) -> Error {
    Error::from_reader(&error)
}
