//! The `--where` of the DLQ commands.

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::DataType;
use chrono::Utc;
use cupel_common::config::Dialect;
use cupel_common::dlq::build_dlq_fields;
use cupel_common::{Context, Error, Result};

use crate::sql::Expression;

const OPTION_NAME: &str = "--where";

/// A SQL predicate over the DLQ's columns.
pub struct DlqCondition(Expression);

impl DlqCondition {
    pub fn compile(sql: &str, dialect: Dialect) -> Result<Self> {
        let expression = Expression::compile(sql, dialect, &build_dlq_fields(), Utc::now()).context(OPTION_NAME)?;
        if expression.data_type != DataType::Boolean {
            let data_type = &expression.data_type;
            return Err(Error::invalid(format!("{OPTION_NAME} must be true or false, but has the type {data_type}")));
        }
        Ok(Self(expression))
    }

    /// Fails if the predicate can't be evaluated for one of `dlq_records`, which have all the DLQ's columns.
    pub fn evaluate(&self, dlq_records: &RecordBatch) -> Result<BooleanArray> {
        let mut errors = Vec::new();
        let values = self.0.evaluate(dlq_records, &mut |_, cause| errors.push(cause))?;
        match errors.first() {
            Some(cause) => Err(Error::invalid(format!("{OPTION_NAME} fails on a dead letter: {cause}"))),
            None => Ok(values.as_boolean().clone()),
        }
    }
}
