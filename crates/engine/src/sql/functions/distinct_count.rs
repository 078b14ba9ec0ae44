//! `count(DISTINCT)` of integers in a `GROUP BY`, with one hash set for each group.
//!
//! DataFusion keeps all groups' values in one set, so nearly every insert misses the CPU cache. Silver's rows arrive
//! partition by partition, and the sets of the groups in use stay in the cache.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, ListArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, FieldRef, Int64Type};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, not_impl_err};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::format_state_name;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, EmitTo, Expr, ExprSchemable, GroupsAccumulator, LogicalPlan,
    Signature, Volatility,
};
use hashbrown::HashSet;

use crate::sql::rewrite_expressions;

pub static GROUPED_DISTINCT_COUNT: LazyLock<Arc<AggregateUDF>> = LazyLock::new(|| {
    Arc::new(GroupedDistinctCount { signature: Signature::exact(vec![DataType::Int64], Volatility::Immutable) }.into())
});

/// `plan` must be optimized already, because the optimizer's rules find `count` by its name.
pub fn replace_distinct_counts(plan: LogicalPlan) -> Result<LogicalPlan> {
    let replaced = plan.transform_up(|node| {
        let schema = match &node {
            LogicalPlan::Aggregate(aggregate) if has_group_key(&aggregate.group_expr) => {
                aggregate.input.schema().clone()
            }
            _ => return Ok(Transformed::no(node)),
        };
        let replace_call = |mut expression: Expr| {
            if let Expr::AggregateFunction(call) = &mut expression
                && call.func.name() == "count"
                && call.params.distinct
                && call.params.order_by.is_empty()
                && let [argument] = &mut call.params.args[..]
                && argument.get_type(&schema)?.is_signed_integer()
            {
                *argument = argument.clone().cast_to(&DataType::Int64, &schema)?;
                call.func = GROUPED_DISTINCT_COUNT.clone();
                return Ok(Transformed::yes(expression));
            }
            Ok(Transformed::no(expression))
        };
        rewrite_expressions(node, |expression| Ok(expression.transform_up(replace_call)?.data)).map(Transformed::yes)
    })?;
    Ok(replaced.data)
}

/// A grouping set can be empty.
fn has_group_key(group_expressions: &[Expr]) -> bool {
    group_expressions.first().is_some_and(|key| !matches!(key, Expr::GroupingSet(_)))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct GroupedDistinctCount {
    signature: Signature,
}

impl AggregateUDFImpl for GroupedDistinctCount {
    fn name(&self) -> &str {
        "grouped_distinct_count"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Int64)
    }

    fn return_field(&self, _: &[FieldRef]) -> Result<FieldRef> {
        Ok(Arc::new(Field::new(self.name(), DataType::Int64, false)))
    }

    fn state_fields(&self, arguments: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        Ok(vec![Arc::new(Field::new_list(format_state_name(arguments.name, "values"), create_value_field(), false))])
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        not_impl_err!("{} without GROUP BY", self.name())
    }

    fn groups_accumulator_supported(&self, _: AccumulatorArgs) -> bool {
        true
    }

    fn create_groups_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(DistinctSets::default()))
    }
}

fn create_value_field() -> FieldRef {
    Arc::new(Field::new_list_field(DataType::Int64, true))
}

fn create_state(lengths: impl Iterator<Item = usize>, values: Vec<i64>) -> Result<Vec<ArrayRef>> {
    let values = Arc::new(Int64Array::from(values));
    Ok(vec![Arc::new(ListArray::try_new(create_value_field(), OffsetBuffer::from_lengths(lengths), values, None)?)])
}

/// Returns the value of each row, or `None` if it is null or `filter` does not select it.
fn iter_selected_values(values: &ArrayRef, filter: Option<&BooleanArray>) -> impl Iterator<Item = Option<i64>> {
    let is_selected = move |row| filter.is_none_or(|filter| filter.is_valid(row) && filter.value(row));
    values.as_primitive::<Int64Type>().iter().enumerate().map(move |(row, value)| value.filter(|_| is_selected(row)))
}

#[derive(Default)]
struct DistinctSets {
    /// By group index.
    sets: Vec<HashSet<i64>>,
    /// The sum of the sets' allocation sizes.
    allocated_bytes: usize,
}

impl DistinctSets {
    #[inline]
    fn insert_value(&mut self, group_index: usize, value: i64) {
        let set = &mut self.sets[group_index];
        if set.len() == set.capacity() {
            self.reserve_values(group_index, 1);
        }
        self.sets[group_index].insert(value);
    }

    fn reserve_values(&mut self, group_index: usize, additional_count: usize) {
        let set = &mut self.sets[group_index];
        self.allocated_bytes -= set.allocation_size();
        set.reserve(additional_count);
        self.allocated_bytes += set.allocation_size();
    }

    fn take_sets(&mut self, emit_to: EmitTo) -> Vec<HashSet<i64>> {
        let sets = emit_to.take_needed(&mut self.sets);
        self.allocated_bytes -= sets.iter().map(HashSet::allocation_size).sum::<usize>();
        sets
    }
}

impl GroupsAccumulator for DistinctSets {
    fn update_batch(
        &mut self,
        columns: &[ArrayRef],
        group_indexes: &[usize],
        filter: Option<&BooleanArray>,
        group_count: usize,
    ) -> Result<()> {
        self.sets.resize_with(group_count, HashSet::new);
        for (&group_index, value) in group_indexes.iter().zip(iter_selected_values(&columns[0], filter)) {
            if let Some(value) = value {
                self.insert_value(group_index, value);
            }
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef], group_indexes: &[usize], group_count: usize) -> Result<()> {
        self.sets.resize_with(group_count, HashSet::new);
        let lists = states[0].as_list::<i32>();
        let values = lists.values().as_primitive::<Int64Type>().values();
        for (&group_index, &[start, end]) in group_indexes.iter().zip(lists.value_offsets().array_windows()) {
            let list = &values[start as usize..end as usize];
            // The set ends with at least as many values as the list has.
            self.reserve_values(group_index, list.len().saturating_sub(self.sets[group_index].len()));
            list.iter().for_each(|&value| self.insert_value(group_index, value));
        }
        Ok(())
    }

    fn evaluate(&mut self, emit_to: EmitTo) -> Result<ArrayRef> {
        Ok(Arc::new(Int64Array::from_iter_values(self.take_sets(emit_to).iter().map(|set| set.len() as i64))))
    }

    fn state(&mut self, emit_to: EmitTo) -> Result<Vec<ArrayRef>> {
        let sets = self.take_sets(emit_to);
        let lengths = Vec::from_iter(sets.iter().map(HashSet::len));
        let mut values = Vec::with_capacity(lengths.iter().sum());
        sets.into_iter().for_each(|set| values.extend(set));
        create_state(lengths.into_iter(), values)
    }

    fn convert_to_state(&self, columns: &[ArrayRef], filter: Option<&BooleanArray>) -> Result<Vec<ArrayRef>> {
        let iter_values = || iter_selected_values(&columns[0], filter);
        create_state(iter_values().map(|value| usize::from(value.is_some())), iter_values().flatten().collect())
    }

    fn size(&self) -> usize {
        self.sets.capacity() * size_of::<HashSet<i64>>() + self.allocated_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn states_merge_into_distinct_counts() {
        let columns: [ArrayRef; 1] =
            [Arc::new(Int64Array::from(vec![Some(1), Some(2), Some(1), None, Some(3), Some(4)]))];
        let filter = BooleanArray::from(vec![Some(true), Some(true), Some(true), Some(true), Some(false), None]);
        let mut partial = DistinctSets::default();
        partial.update_batch(&columns, &[0, 0, 0, 1, 1, 1], Some(&filter), 2).unwrap();
        let mut merged = DistinctSets::default();
        merged.merge_batch(&partial.state(EmitTo::First(1)).unwrap(), &[0], 3).unwrap();
        merged.merge_batch(&partial.state(EmitTo::All).unwrap(), &[1], 3).unwrap();
        merged.merge_batch(&partial.convert_to_state(&columns, None).unwrap(), &[0, 2, 2, 1, 0, 2], 3).unwrap();
        assert_eq!(merged.allocated_bytes, merged.sets.iter().map(HashSet::allocation_size).sum::<usize>());
        assert_eq!(merged.evaluate(EmitTo::All).unwrap().as_primitive::<Int64Type>().values(), &[3, 0, 3]);
        assert_eq!((partial.size(), merged.size()), (0, 0));
    }
}
