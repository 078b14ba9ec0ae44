//! Gives a kernel the arguments of one row. The planner has cast them to the types that the kernel reads.

use std::any::Any;
use std::cell::OnceCell;
use std::cmp::Ordering;
use std::ops::Range;
use std::rc::Rc;

use arrow::array::{Array, ArrayRef, AsArray, DynComparator, StringArray, make_comparator};
use arrow::buffer::{NullBuffer, ScalarBuffer};
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type, IntervalYearMonthType};
use datafusion::common::{DataFusionError, Result};
use datafusion::logical_expr::ColumnarValue;

use crate::sql::spark::types::MONTH_INTERVAL;

/// The values of an argument, in the widest type of their kind.
enum Values {
    Integers(ScalarBuffer<i64>),
    Decimals(ScalarBuffer<i128>, i8),
    Floats(ScalarBuffer<f64>),
    Texts(StringArray),
    Other,
}

struct Argument {
    array: ArrayRef,
    values: Values,
    nulls: Option<NullBuffer>,
    /// Whether `array` has one value for all rows.
    is_constant: bool,
}

impl Argument {
    fn new(value: &ColumnarValue) -> Result<Self> {
        let is_constant = matches!(value, ColumnarValue::Scalar(_));
        let array = match value {
            ColumnarValue::Scalar(scalar) => scalar.to_array()?,
            ColumnarValue::Array(array) => array.clone(),
        };
        let values = match array.data_type() {
            DataType::Utf8 => Values::Texts(array.as_string().clone()),
            &DataType::Decimal128(_, scale) => {
                Values::Decimals(array.as_primitive::<Decimal128Type>().values().clone(), scale)
            }
            &MONTH_INTERVAL => {
                let months = array.as_primitive::<IntervalYearMonthType>().values();
                Values::Integers(months.iter().copied().map(i64::from).collect())
            }
            data_type if data_type.is_floating() => {
                Values::Floats(cast(&array, &DataType::Float64)?.as_primitive::<Float64Type>().values().clone())
            }
            data_type if data_type.is_primitive() || *data_type == DataType::Boolean => {
                Values::Integers(cast(&array, &DataType::Int64)?.as_primitive::<Int64Type>().values().clone())
            }
            _ => Values::Other,
        };
        Ok(Self { nulls: array.logical_nulls(), array, values, is_constant })
    }

    fn get_index(&self, row_index: usize) -> usize {
        if self.is_constant { 0 } else { row_index }
    }
}

pub struct Rows<'a> {
    arguments: Vec<Argument>,
    row_count: usize,
    result_type: &'a DataType,
    /// Whether an error that Spark raises too becomes null.
    is_try: bool,
    /// What [`Row::compile`] made of a constant argument.
    compiled: OnceCell<Rc<dyn Any>>,
    comparator: OnceCell<DynComparator>,
}

impl<'a> Rows<'a> {
    pub fn new(arguments: &[ColumnarValue], row_count: usize, result_type: &'a DataType, is_try: bool) -> Result<Self> {
        let arguments = arguments.iter().map(Argument::new).collect::<Result<_>>()?;
        Ok(Self { arguments, row_count, result_type, is_try, compiled: OnceCell::new(), comparator: OnceCell::new() })
    }

    /// Applies `kernel` to each row in which no argument is null. The other rows give `None`.
    pub fn map<'b, T>(
        &'b self,
        kernel: impl Fn(&Row<'b>) -> Result<Option<T>>,
    ) -> impl Iterator<Item = Result<Option<T>>> {
        (0..self.row_count).map(move |index| {
            let is_null = |argument: &Argument| {
                argument.nulls.as_ref().is_some_and(|nulls| nulls.is_null(argument.get_index(index)))
            };
            if self.arguments.iter().any(is_null) {
                return Ok(None);
            }
            match kernel(&Row { rows: self, index }) {
                Err(DataFusionError::Execution(_)) if self.is_try => Ok(None),
                result => result,
            }
        })
    }

    /// Returns the elements of all arrays, or the values of all maps, in the argument at `position`.
    pub fn get_elements(&self, position: usize) -> &ArrayRef {
        let array = &self.arguments[position].array;
        array.as_list_opt::<i32>().map_or_else(|| array.as_map().values(), |lists| lists.values())
    }
}

pub struct Row<'a> {
    rows: &'a Rows<'a>,
    index: usize,
}

impl<'a> Row<'a> {
    fn get_argument(&self, position: usize) -> (&'a Argument, usize) {
        let argument = &self.rows.arguments[position];
        (argument, argument.get_index(self.index))
    }

    pub fn has_argument(&self, position: usize) -> bool {
        position < self.rows.arguments.len()
    }

    pub fn result_type(&self) -> &DataType {
        self.rows.result_type
    }

    /// Returns the array of the argument at `position`, and this row's index in it.
    pub fn cell(&self, position: usize) -> (&'a dyn Array, usize) {
        let (argument, index) = self.get_argument(position);
        (&argument.array, index)
    }

    pub fn integer(&self, position: usize) -> i64 {
        match self.get_argument(position) {
            (Argument { values: Values::Integers(values), .. }, index) => values[index],
            _ => unreachable!("the argument is stored as an integer"),
        }
    }

    pub fn optional_integer(&self, position: usize) -> Option<i64> {
        self.has_argument(position).then(|| self.integer(position))
    }

    /// Returns the unscaled value and the scale of a decimal or an integer.
    pub fn decimal(&self, position: usize) -> (i128, i8) {
        match self.get_argument(position) {
            (Argument { values: Values::Decimals(values, scale), .. }, index) => (values[index], *scale),
            _ => (self.integer(position).into(), 0),
        }
    }

    pub fn float(&self, position: usize) -> f64 {
        match self.get_argument(position) {
            (Argument { values: Values::Floats(values), .. }, index) => values[index],
            _ => unreachable!("the argument is a float"),
        }
    }

    pub fn text(&self, position: usize) -> &'a str {
        match self.get_argument(position) {
            (Argument { values: Values::Texts(texts), .. }, index) => texts.value(index),
            _ => unreachable!("the argument is a string"),
        }
    }

    pub fn optional_text(&self, position: usize) -> Option<&'a str> {
        self.has_argument(position).then(|| self.text(position))
    }

    /// Returns [`Rows::get_elements`], and this row's indexes in it.
    pub fn elements(&self, position: usize) -> (&'a ArrayRef, Range<usize>) {
        let (array, index) = self.cell(position);
        let offsets = array.as_list_opt::<i32>().map_or_else(|| array.as_map().offsets(), |lists| lists.offsets());
        (self.rows.get_elements(position), offsets[index] as usize..offsets[index + 1] as usize)
    }

    /// Returns a function that compares an index in `left` with one in `right`. Null is the least value. Every row has
    /// to pass the same arrays.
    pub fn create_comparator(
        &self,
        left: &dyn Array,
        right: &dyn Array,
    ) -> Result<&'a dyn Fn(usize, usize) -> Ordering> {
        if let Some(comparator) = self.rows.comparator.get() {
            return Ok(comparator);
        }
        let comparator = make_comparator(left, right, SortOptions::default())?;
        Ok(self.rows.comparator.get_or_init(|| comparator))
    }

    /// Applies `compile` to the string at `position`, only once for a batch if that is a constant.
    pub fn compile<T: 'static>(&self, position: usize, compile: impl Fn(&str) -> Result<Rc<T>>) -> Result<Rc<T>> {
        if let Some(compiled) = self.rows.compiled.get().and_then(|compiled| compiled.clone().downcast().ok()) {
            return Ok(compiled);
        }
        let compiled = compile(self.text(position))?;
        if self.rows.arguments[position].is_constant {
            self.rows.compiled.get_or_init(|| compiled.clone());
        }
        Ok(compiled)
    }
}
