//! Summaries of doubles that can be merged, with Chan's formulas for the variance and covariance of a union.

use std::fmt::Debug;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::Float64Type;

/// The summary of a set of rows. The default is that of the empty set.
pub trait Summary: Copy + Debug + Default + Send + Sync + 'static {
    type Row: Copy + Debug + Send + Sync;
    const ARGUMENT_COUNT: usize;

    /// Returns the rows in which no argument is null.
    fn read_rows(arguments: &[ArrayRef]) -> impl Iterator<Item = Self::Row>;
    fn from_row(row: Self::Row) -> Self;
    fn is_empty(&self) -> bool;
    fn merge_nonempty(self, other: Self) -> Self;

    fn merge(self, other: Self) -> Self {
        match (self.is_empty(), other.is_empty()) {
            (true, _) => other,
            (_, true) => self,
            _ => self.merge_nonempty(other),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Moments {
    pub count: f64,
    pub sum: f64,
    pub mean: f64,
    /// The sum of the squared deviations from `mean`.
    pub squared_deviations: f64,
}

impl Moments {
    /// `correction` is 1 for a sample and 0 for a population.
    pub fn compute_variance(self, correction: f64) -> Option<f64> {
        (self.count > correction).then(|| self.squared_deviations / (self.count - correction))
    }
}

impl Summary for Moments {
    type Row = f64;
    const ARGUMENT_COUNT: usize = 1;

    fn read_rows(arguments: &[ArrayRef]) -> impl Iterator<Item = f64> {
        arguments[0].as_primitive::<Float64Type>().iter().flatten()
    }

    fn from_row(value: f64) -> Self {
        Self { count: 1.0, sum: value, mean: value, squared_deviations: 0.0 }
    }

    fn is_empty(&self) -> bool {
        self.count == 0.0
    }

    fn merge_nonempty(self, other: Self) -> Self {
        let count = self.count + other.count;
        let difference = other.mean - self.mean;
        let added_deviations = difference * difference * self.count * other.count / count;
        Self {
            count,
            sum: self.sum + other.sum,
            mean: self.mean + difference * other.count / count,
            squared_deviations: self.squared_deviations + other.squared_deviations + added_deviations,
        }
    }
}

/// The moments of the arguments of a function such as `regr_slope(y, x)`.
#[derive(Clone, Copy, Debug, Default)]
pub struct CoMoments {
    pub y: Moments,
    pub x: Moments,
    /// The sum of the products of each row's deviations from `y.mean` and `x.mean`.
    pub deviation_products: f64,
}

impl CoMoments {
    /// `correction` is 1 for a sample and 0 for a population.
    pub fn compute_covariance(self, correction: f64) -> Option<f64> {
        (self.x.count > correction).then(|| self.deviation_products / (self.x.count - correction))
    }

    /// Returns `None` if `y` or `x` is constant.
    pub fn compute_correlation(self) -> Option<f64> {
        if self.y.squared_deviations == 0.0 || self.x.squared_deviations == 0.0 {
            return None;
        }
        let correlation = self.deviation_products / self.y.squared_deviations.sqrt() / self.x.squared_deviations.sqrt();
        Some(correlation.clamp(-1.0, 1.0))
    }

    /// Returns `None` if `x` is constant.
    pub fn compute_slope(self) -> Option<f64> {
        (self.x.squared_deviations != 0.0).then(|| self.deviation_products / self.x.squared_deviations)
    }
}

impl Summary for CoMoments {
    type Row = (f64, f64);
    const ARGUMENT_COUNT: usize = 2;

    fn read_rows(arguments: &[ArrayRef]) -> impl Iterator<Item = (f64, f64)> {
        let y_values = arguments[0].as_primitive::<Float64Type>();
        let x_values = arguments[1].as_primitive::<Float64Type>();
        y_values.iter().zip(x_values).filter_map(|(y, x)| y.zip(x))
    }

    fn from_row((y, x): (f64, f64)) -> Self {
        Self { y: Moments::from_row(y), x: Moments::from_row(x), deviation_products: 0.0 }
    }

    fn is_empty(&self) -> bool {
        self.x.is_empty()
    }

    fn merge_nonempty(self, other: Self) -> Self {
        let weight = self.x.count * other.x.count / (self.x.count + other.x.count);
        let added_products = (other.y.mean - self.y.mean) * (other.x.mean - self.x.mean) * weight;
        Self {
            y: self.y.merge_nonempty(other.y),
            x: self.x.merge_nonempty(other.x),
            deviation_products: self.deviation_products + other.deviation_products + added_products,
        }
    }
}
