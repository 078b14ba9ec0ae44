//! Skips the files and row groups in which no row can match a scan's filter.
//!
//! The planner derives a pruning filter from the query's filters with [`build_pruning_filter`]. A [`ScanPruner`] for
//! it prunes files on the coordinator, and row groups in each task.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Int64Array, StringArray, UInt64Array};
use arrow::datatypes::{Schema, SchemaRef};
use cupel_common::schema::{FieldNaming, build_arrow_schema};
use cupel_table::parquet::{RowGroupFilter, RowGroupStatistics};
use cupel_table::{ColumnStatistics, DataFile, StatValue, TableDescriptor};
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::{Column, DFSchema, Result, ScalarValue};
use datafusion::logical_expr::utils::{conjunction, disjunction, split_binary, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use datafusion::physical_optimizer::pruning::{PruningPredicate, PruningPredicateBuilder};

use super::error::map_datafusion_error;
use crate::sql::SESSION_STATE;

/// With more values, nearly every Bloom filter has a false positive for one of them.
const MAX_BLOOM_PROBES: usize = 64;

/// Returns a filter that holds for every row that matches all `filters`, and only compares columns with literals.
///
/// [`PruningPredicate`] accepts more, but it assumes that every cast preserves order, which `CAST(n AS BOOLEAN)` does
/// not. It also evaluates casts on the bounds, where they can fail although they succeed for every row.
pub fn build_pruning_filter(filters: &[Expr], schema: &Schema) -> Option<Expr> {
    conjunction(filters.iter().filter_map(|filter| retain_comparisons(filter, schema)))
}

fn retain_comparisons(filter: &Expr, schema: &Schema) -> Option<Expr> {
    use Operator::{And, Eq, Gt, GtEq, Lt, LtEq, NotEq, Or};
    let is_prunable = match filter {
        Expr::BinaryExpr(BinaryExpr { op: And, .. }) => {
            let conjuncts = split_conjunction(filter).into_iter();
            return conjunction(conjuncts.filter_map(|conjunct| retain_comparisons(conjunct, schema)));
        }
        Expr::BinaryExpr(BinaryExpr { op: Or, .. }) => {
            let disjuncts = split_binary(filter, Or).into_iter().map(|disjunct| retain_comparisons(disjunct, schema));
            return disjunction(disjuncts.collect::<Option<Vec<_>>>()?);
        }
        Expr::BinaryExpr(binary) if matches!(binary.op, Eq | NotEq | Lt | LtEq | Gt | GtEq) => {
            match_comparison(binary, schema).is_some()
        }
        Expr::InList(list) => list.list.iter().all(|value| match_operands(&list.expr, value, schema).is_some()),
        // Writers disagree about the null count of a nested column.
        Expr::IsNull(operand) | Expr::IsNotNull(operand) => {
            find_column(operand, schema).is_some_and(|column| !schema.field(column).data_type().is_nested())
        }
        _ => false,
    };
    is_prunable.then(|| filter.clone())
}

fn find_column(expression: &Expr, schema: &Schema) -> Option<usize> {
    Some(schema.fields().find(&expression.try_as_col()?.name)?.0)
}

/// Returns the column index and the value, if `literal` has the type of `column` and statistics support that type.
fn match_operands(column: &Expr, literal: &Expr, schema: &Schema) -> Option<(usize, StatValue)> {
    let column = find_column(column, schema)?;
    let literal = literal.as_literal().filter(|value| value.data_type() == *schema.field(column).data_type())?;
    let (value, _) = StatValue::compute_range(&literal.to_array().ok()?)?;
    Some((column, value))
}

/// Like [`match_operands`], with the literal on either side.
fn match_comparison(comparison: &BinaryExpr, schema: &Schema) -> Option<(usize, StatValue)> {
    let BinaryExpr { left, right, .. } = comparison;
    match_operands(left, right, schema).or_else(|| match_operands(right, left, schema))
}

/// Returns the indexes of the columns that `filter` refers to.
pub fn list_filter_columns(filter: &Expr, descriptor: &TableDescriptor) -> BTreeSet<usize> {
    let find_index = |column: &Column| descriptor.fields.iter().position(|field| field.name == column.name);
    filter.column_refs().into_iter().filter_map(find_index).collect()
}

pub struct ScanPruner {
    schema: SchemaRef,
    filter_columns: BTreeSet<usize>,
    predicate: PruningPredicate,
    lookups: Vec<Lookup>,
}

/// A conjunct of the filter that Bloom filters can refute, such as `a IN (1, 2) OR b = 3 OR a > 9`.
///
/// [`PruningStatistics::contained`] is not used, because it is called before the ranges are compared, and cannot
/// return a storage error.
struct Lookup {
    /// The column index and the value of each equality.
    equalities: Vec<(usize, StatValue)>,
    /// Covers the disjuncts that are not equalities.
    remainder: Option<PruningPredicate>,
}

impl ScanPruner {
    /// `filter` is from [`build_pruning_filter`].
    pub fn new(filter: &Expr, descriptor: &TableDescriptor) -> Result<Self> {
        let schema = build_arrow_schema(&descriptor.fields, FieldNaming::Logical);
        let mut lookups = Vec::new();
        for conjunct in split_conjunction(filter) {
            lookups.extend(build_lookup(conjunct, &schema)?);
        }
        let predicate = build_predicate(filter.clone(), &schema)?;
        Ok(Self { schema, filter_columns: list_filter_columns(filter, descriptor), predicate, lookups })
    }

    /// Returns those of `files` that may have a matching row.
    pub fn prune_files<'a>(&self, files: &'a [DataFile], descriptor: &TableDescriptor) -> Result<Vec<&'a DataFile>> {
        let statistics = self.collect_statistics(files.iter().map(DataFile::row_count).collect(), |column| {
            files.iter().map(|file| file.get_column_statistics(descriptor, column)).collect()
        });
        let may_match = self.predicate.prune(&statistics)?;
        Ok(files.iter().zip(may_match).filter_map(|(file, may_match)| may_match.then_some(file)).collect())
    }

    fn collect_statistics(
        &self,
        row_counts: UInt64Array,
        collect_column: impl Fn(usize) -> Vec<ColumnStatistics>,
    ) -> ContainerStatistics<'_> {
        let columns = self.filter_columns.iter().map(|&column| (column, collect_column(column))).collect();
        ContainerStatistics { schema: &self.schema, row_counts, columns }
    }
}

impl RowGroupFilter for ScanPruner {
    fn may_match(&self, row_group: &RowGroupStatistics<'_>) -> cupel_common::Result<bool> {
        let row_counts = UInt64Array::from(vec![row_group.row_count()]);
        let statistics = self.collect_statistics(row_counts, |column| vec![row_group.get_column_statistics(column)]);
        let may_satisfy = |predicate: &PruningPredicate| {
            predicate.prune(&statistics).map(|results| results[0]).map_err(map_datafusion_error)
        };
        if !may_satisfy(&self.predicate)? {
            return Ok(false);
        }
        for lookup in &self.lookups {
            let may_satisfy_remainder = lookup.remainder.as_ref().map_or(Ok(false), may_satisfy)?;
            if !may_satisfy_remainder && !may_contain_any(row_group, &statistics, &lookup.equalities)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Probes the Bloom filters of `row_group` for those values that are within the ranges of its `statistics`.
fn may_contain_any(
    row_group: &RowGroupStatistics<'_>,
    statistics: &ContainerStatistics<'_>,
    equalities: &[(usize, StatValue)],
) -> cupel_common::Result<bool> {
    let candidates = equalities.iter().filter(|(column, value)| {
        statistics.columns[column][0].range.as_ref().is_none_or(|(min, max)| min <= value && value <= max)
    });
    for (probe_count, (column, value)) in candidates.enumerate() {
        if probe_count == MAX_BLOOM_PROBES || row_group.may_contain(*column, value)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn build_predicate(filter: Expr, schema: &SchemaRef) -> Result<PruningPredicate> {
    let physical_filter = SESSION_STATE.create_physical_expr(filter, &DFSchema::try_from(schema.clone())?)?;
    // By default, an `IN` list of more than 20 values prunes nothing.
    let builder = PruningPredicateBuilder::new().with_file_schema(schema.clone()).with_max_in_list_size(usize::MAX);
    builder.try_build(physical_filter)
}

/// Returns `None` if no disjunct of `conjunct` is an equality or an `IN` list.
fn build_lookup(conjunct: &Expr, schema: &SchemaRef) -> Result<Option<Lookup>> {
    let mut equalities = Vec::new();
    let mut other_disjuncts = Vec::new();
    for disjunct in split_binary(conjunct, Operator::Or) {
        match match_equalities(disjunct, schema) {
            Some(matched) => equalities.extend(matched),
            None => other_disjuncts.push(disjunct.clone()),
        }
    }
    if equalities.is_empty() {
        return Ok(None);
    }
    let remainder = disjunction(other_disjuncts).map(|filter| build_predicate(filter, schema)).transpose()?;
    Ok(Some(Lookup { equalities, remainder }))
}

fn match_equalities(filter: &Expr, schema: &Schema) -> Option<Vec<(usize, StatValue)>> {
    match filter {
        Expr::BinaryExpr(binary) if binary.op == Operator::Eq => Some(vec![match_comparison(binary, schema)?]),
        Expr::InList(list) if !list.negated => {
            list.list.iter().map(|value| match_operands(&list.expr, value, schema)).collect()
        }
        _ => None,
    }
}

/// The statistics of some files or row groups, which DataFusion calls containers.
struct ContainerStatistics<'a> {
    schema: &'a Schema,
    row_counts: UInt64Array,
    /// By column index, with an entry for each container.
    columns: HashMap<usize, Vec<ColumnStatistics>>,
}

impl ContainerStatistics<'_> {
    fn find_column(&self, column: &Column) -> Option<(usize, &[ColumnStatistics])> {
        let (index, _) = self.schema.fields().find(&column.name)?;
        Some((index, self.columns.get(&index)?))
    }

    /// DataFusion casts the result to the column's type. A bound that overflows that type becomes null, or unknown.
    fn collect_bounds(&self, column: &Column, select: fn(&(StatValue, StatValue)) -> &StatValue) -> Option<ArrayRef> {
        let (index, statistics) = self.find_column(column)?;
        let bounds = statistics.iter().map(|statistics| statistics.range.as_ref().map(select));
        if self.schema.field(index).data_type().is_string() {
            return Some(Arc::new(StringArray::from_iter(bounds.map(|bound| bound?.as_text()))));
        }
        Some(Arc::new(Int64Array::from_iter(bounds.map(|bound| bound?.as_number()))))
    }
}

impl PruningStatistics for ContainerStatistics<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        self.collect_bounds(column, |(min, _)| min)
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        self.collect_bounds(column, |(_, max)| max)
    }

    fn num_containers(&self) -> usize {
        self.row_counts.len()
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        let (_, statistics) = self.find_column(column)?;
        Some(Arc::new(UInt64Array::from_iter(statistics.iter().map(|statistics| statistics.null_count))))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(self.row_counts.clone()))
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::DataType;
    use cupel_common::schema::{Field, Type};
    use cupel_table::{ColumnMapping, FileStatistics, TableFormat};
    use datafusion::logical_expr::{cast, col, lit};

    use super::*;

    const ROW_COUNT: u64 = 10;

    fn create_file(path: &str, range: Option<(i64, i64)>, null_count: Option<u64>) -> DataFile {
        let range = range.map(|(min, max)| (StatValue::Number(min), StatValue::Number(max)));
        let columns = [("n".to_owned(), ColumnStatistics { range, null_count })].into();
        let statistics = FileStatistics { row_count: Some(ROW_COUNT), columns, stored: None };
        DataFile { path: path.to_owned(), statistics, ..DataFile::default() }
    }

    /// Returns the paths of the files that remain for `filter`. The file without statistics must be among them.
    fn list_remaining_files(filter: Expr) -> String {
        let descriptor = TableDescriptor {
            url: "memory:///table".parse().unwrap(),
            format: TableFormat::Delta,
            table_id: String::new(),
            fields: vec![Field::new("n", Type::Int)],
            partition_by: Vec::new(),
            column_mapping: ColumnMapping::None,
            partition_fields: Vec::new(),
            name_mapping: Default::default(),
            write_properties: Default::default(),
            state_directory: None,
        };
        let files = [
            create_file("unknown", None, None),
            create_file("low", Some((-5, 5)), Some(0)),
            create_file("high", Some((100, 200)), Some(1)),
            create_file("null", None, Some(ROW_COUNT)),
        ];
        let schema = build_arrow_schema(&descriptor.fields, FieldNaming::Logical);
        let filter = build_pruning_filter(&[filter], &schema).unwrap_or(lit(true));
        let remaining = ScanPruner::new(&filter, &descriptor).unwrap().prune_files(&files, &descriptor).unwrap();
        assert_eq!(remaining[0].path, "unknown");
        Vec::from_iter(remaining[1..].iter().map(|file| file.path.as_str())).join(" ")
    }

    #[test]
    fn comparisons_prune_by_range_and_null_count() {
        assert_eq!(list_remaining_files(col("n").gt_eq(lit(5))), "low high");
        assert_eq!(list_remaining_files(lit(5).lt(col("n"))), "high");
        assert_eq!(list_remaining_files(col("n").eq(lit(50)).or(col("n").lt(lit(0)))), "low");
        assert_eq!(list_remaining_files(col("n").is_null()), "high null");
    }

    #[test]
    fn long_in_list_prunes() {
        assert_eq!(list_remaining_files(col("n").in_list((6..=100).map(lit).collect(), false)), "high");
        assert_eq!(list_remaining_files(col("n").in_list((6..100).map(lit).collect(), false)), "");
    }

    #[test]
    fn cast_prunes_nothing() {
        let is_zero = cast(col("n"), DataType::Boolean).eq(lit(false));
        assert_eq!(list_remaining_files(is_zero.clone()), "low high null");
        assert_eq!(list_remaining_files(is_zero.clone().or(col("n").gt(lit(300)))), "low high null");
        assert_eq!(list_remaining_files(is_zero.and(col("n").lt(lit(50)))), "low");
    }
}
