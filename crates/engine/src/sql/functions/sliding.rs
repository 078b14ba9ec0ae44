//! Statistics of doubles over a sliding window.
//!
//! DataFusion subtracts each value that leaves the window. So after `1e20, 1, 1` its sum of the last two is 0, and after
//! an infinity every sum is NaN. These functions keep the window in a queue of two stacks, and never subtract.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue, not_impl_err};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{Accumulator, AggregateUDF, Volatility, create_udaf};

use super::moments::{CoMoments, Moments, Summary};

/// Computes a result from the summary of at least one row.
type Statistic<S> = fn(S) -> Option<f64>;

/// By the name of DataFusion's function.
const UNIVARIATE_STATISTICS: [(&str, Statistic<Moments>); 6] = [
    ("sum", |moments| Some(moments.sum)),
    ("avg", |moments| Some(moments.sum / moments.count)),
    ("var", |moments| moments.compute_variance(1.0)),
    ("var_pop", |moments| moments.compute_variance(0.0)),
    ("stddev", |moments| moments.compute_variance(1.0).map(f64::sqrt)),
    ("stddev_pop", |moments| moments.compute_variance(0.0).map(f64::sqrt)),
];

/// By the name of DataFusion's function. `regr_count` is absent, since it subtracts only integers.
const BIVARIATE_STATISTICS: [(&str, Statistic<CoMoments>); 11] = [
    ("corr", CoMoments::compute_correlation),
    ("covar_samp", |moments| moments.compute_covariance(1.0)),
    ("covar_pop", |moments| moments.compute_covariance(0.0)),
    ("regr_slope", CoMoments::compute_slope),
    ("regr_intercept", |moments| moments.compute_slope().map(|slope| moments.y.mean - slope * moments.x.mean)),
    ("regr_r2", |moments| moments.compute_correlation().map(|correlation| correlation * correlation)),
    ("regr_avgx", |moments| Some(moments.x.mean)),
    ("regr_avgy", |moments| Some(moments.y.mean)),
    ("regr_sxx", |moments| Some(moments.x.squared_deviations)),
    ("regr_syy", |moments| Some(moments.y.squared_deviations)),
    ("regr_sxy", |moments| Some(moments.deviation_products)),
];

pub fn create_functions() -> impl Iterator<Item = Arc<AggregateUDF>> {
    UNIVARIATE_STATISTICS.iter().map(create_function).chain(BIVARIATE_STATISTICS.iter().map(create_function))
}

/// Returns the function that replaces DataFusion's `builtin_name` in a sliding window, if there is one.
pub fn create_replacement(builtin_name: &str) -> Option<Arc<AggregateUDF>> {
    let univariate = UNIVARIATE_STATISTICS.iter().find(|(name, _)| *name == builtin_name);
    let bivariate = BIVARIATE_STATISTICS.iter().find(|(name, _)| *name == builtin_name);
    univariate.map(create_function).or_else(|| bivariate.map(create_function))
}

fn create_function<S: Summary>(&(builtin_name, statistic): &(&str, Statistic<S>)) -> Arc<AggregateUDF> {
    let create_accumulator = move |_: AccumulatorArgs| -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(SlidingAccumulator {
            statistic,
            newer_rows: Vec::new(),
            newer_summary: S::default(),
            older_summaries: Vec::new(),
        }))
    };
    Arc::new(create_udaf(
        &format!("sliding_{builtin_name}"),
        vec![DataType::Float64; S::ARGUMENT_COUNT],
        Arc::new(DataType::Float64),
        Volatility::Immutable,
        Arc::new(create_accumulator),
        Arc::new(Vec::new()),
    ))
}

#[derive(Debug)]
struct SlidingAccumulator<S: Summary> {
    statistic: Statistic<S>,
    /// Oldest first.
    newer_rows: Vec<S::Row>,
    newer_summary: S,
    /// For each older row, newest first, the summary of it and of those before it in this stack.
    older_summaries: Vec<S>,
}

impl<S: Summary> Accumulator for SlidingAccumulator<S> {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        for row in S::read_rows(columns) {
            self.newer_rows.push(row);
            self.newer_summary = self.newer_summary.merge(S::from_row(row));
        }
        Ok(())
    }

    fn retract_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        for _ in S::read_rows(columns) {
            if self.older_summaries.is_empty() {
                let mut summary = S::default();
                for row in self.newer_rows.drain(..).rev() {
                    summary = summary.merge(S::from_row(row));
                    self.older_summaries.push(summary);
                }
                self.newer_summary = S::default();
            }
            self.older_summaries.pop();
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let summary = self.older_summaries.last().copied().unwrap_or_default().merge(self.newer_summary);
        Ok(ScalarValue::Float64(if summary.is_empty() { None } else { (self.statistic)(summary) }))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        not_impl_err!("a sliding function outside a window")
    }

    fn merge_batch(&mut self, _: &[ArrayRef]) -> Result<()> {
        not_impl_err!("a sliding function outside a window")
    }

    fn size(&self) -> usize {
        size_of::<Self>()
            + self.newer_rows.capacity() * size_of::<S::Row>()
            + self.older_summaries.capacity() * size_of::<S>()
    }
}
