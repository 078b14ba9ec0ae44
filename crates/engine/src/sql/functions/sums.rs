//! The sums that a wider input type alone can't protect from overflow.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::format_state_name;
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, Signature};

/// `sum` with checked addition, one value at a time. It is for intervals, and for `DISTINCT` in a sliding window.
pub static CHECKED_SUM: LazyLock<Arc<AggregateUDF>> =
    LazyLock::new(|| Arc::new(CheckedSum { signature: sum_udaf().signature().clone() }.into()));

#[derive(Debug, PartialEq, Eq, Hash)]
struct CheckedSum {
    signature: Signature,
}

impl AggregateUDFImpl for CheckedSum {
    fn name(&self) -> &str {
        "checked_sum"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, argument_types: &[DataType]) -> Result<DataType> {
        sum_udaf().return_type(argument_types)
    }

    fn accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(CheckedSumAccumulator {
            total: ScalarValue::new_zero(arguments.return_type())?,
            value_count: 0,
            occurrences: arguments.is_distinct.then(HashMap::new),
        }))
    }

    fn state_fields(&self, arguments: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let element = Field::new_list_field(arguments.return_type().clone(), true);
        Ok(vec![Arc::new(Field::new_list(format_state_name(arguments.name, "addends"), element, true))])
    }
}

#[derive(Debug)]
struct CheckedSumAccumulator {
    total: ScalarValue,
    /// How many values `total` includes.
    value_count: usize,
    /// For `DISTINCT`, how often each value occurs.
    occurrences: Option<HashMap<ScalarValue, usize>>,
}

impl CheckedSumAccumulator {
    fn read_values(&self, values: &ArrayRef) -> Result<Vec<ScalarValue>> {
        let values = arrow::compute::cast(values, &self.total.data_type())?;
        let rows = (0..values.len()).filter(|&row| values.is_valid(row));
        rows.map(|row| ScalarValue::try_from_array(&values, row)).collect()
    }

    /// Decimal arithmetic adds a digit of precision, which the result type doesn't have.
    fn set_total(&mut self, total: ScalarValue) -> Result<()> {
        self.total = total.cast_to(&self.total.data_type())?;
        Ok(())
    }
}

impl Accumulator for CheckedSumAccumulator {
    fn update_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        for value in self.read_values(&columns[0])? {
            if let Some(occurrences) = &mut self.occurrences {
                let count = occurrences.entry(value.clone()).or_default();
                *count += 1;
                if *count > 1 {
                    continue;
                }
            }
            self.set_total(self.total.add_checked(value)?)?;
            self.value_count += 1;
        }
        Ok(())
    }

    fn retract_batch(&mut self, columns: &[ArrayRef]) -> Result<()> {
        for value in self.read_values(&columns[0])? {
            if let Some(occurrences) = &mut self.occurrences {
                if let Some(count @ 2..) = occurrences.get_mut(&value) {
                    *count -= 1;
                    continue;
                }
                occurrences.remove(&value);
            }
            self.set_total(self.total.sub_checked(value)?)?;
            self.value_count -= 1;
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        if self.value_count == 0 { ScalarValue::try_from(self.total.data_type()) } else { Ok(self.total.clone()) }
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let addends = match &self.occurrences {
            Some(occurrences) => occurrences.keys().cloned().collect(),
            None => vec![self.evaluate()?],
        };
        Ok(vec![ScalarValue::List(ScalarValue::new_list_nullable(&addends, &self.total.data_type()))])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        states[0].as_list::<i32>().iter().flatten().try_for_each(|addends| self.update_batch(&[addends]))
    }

    fn size(&self) -> usize {
        let capacity = self.occurrences.as_ref().map_or(0, HashMap::capacity);
        size_of::<Self>() + capacity * size_of::<(ScalarValue, usize)>()
    }
}
