//! The analyzer rules that make SQL exact. Queries and single expressions both pass through them.
//!
//! ```text
//! coerce_operands   gives operands a common type where DataFusion's choice would lose digits or years
//! type_coercion     DataFusion's own
//! check_aggregates  replaces the aggregate and window calls that would overflow, lose digits or misorder
//! check_values      replaces the casts, operators and sort keys that would wrap, round, truncate or misorder
//! ```
//!
//! Every rule keeps the names of a plan's columns. Only `coerce_operands` changes their types.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::expr_rewriter::{NamePreserver, coerce_plan_expr_for_schema};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Projection, Union, Values};
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::resolve_grouping_function::ResolveGroupingFunction;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;

use super::coercion::{coerce_operands, coerce_result, unify_types};
use super::functions::numbers::DECIMAL_TO_DOUBLE;
use super::literals::is_long_literal;
use super::operands::Role;
use super::{aggregates, checks, ordering};

pub fn create_rules() -> Vec<Arc<dyn AnalyzerRule + Send + Sync>> {
    vec![
        Arc::new(ResolveGroupingFunction::new()),
        Arc::new(Rule { name: "coerce_operands", rewrite: |plan| coerce_plan(plan, &DFSchema::empty()) }),
        Arc::new(TypeCoercion::new()),
        Arc::new(Rule { name: "check_aggregates", rewrite: aggregates::check_aggregates }),
        Arc::new(Rule { name: "check_values", rewrite: check_values }),
    ]
}

#[derive(Debug)]
struct Rule {
    name: &'static str,
    rewrite: fn(LogicalPlan) -> Result<LogicalPlan>,
}

impl AnalyzerRule for Rule {
    fn name(&self) -> &str {
        self.name
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        (self.rewrite)(plan)
    }
}

/// Applies `rewrite` to each expression of `node`, and keeps the expression's name.
pub fn rewrite_expressions(node: LogicalPlan, rewrite: impl Fn(Expr) -> Result<Expr>) -> Result<LogicalPlan> {
    let names = NamePreserver::new(&node);
    let rewrite_named = |expression: Expr| {
        let name = names.save(&expression);
        Ok(Transformed::yes(name.restore(rewrite(expression)?)))
    };
    let rewritten = node.map_expressions(|expression| match expression {
        Expr::GroupingSet(_) => expression.map_children(rewrite_named),
        _ => rewrite_named(expression),
    })?;
    Ok(rewritten.data)
}

fn check_values(plan: LogicalPlan) -> Result<LogicalPlan> {
    let checked = plan.transform_up_with_subqueries(|node| {
        let schema = merge_schema(&node.inputs());
        let check_node = |expression| checks::add_checks(expression, &schema).map(Transformed::yes);
        let mut node = rewrite_expressions(node, |expression| Ok(expression.transform_up(check_node)?.data))?;
        ordering::rewrite_plan_order(&mut node, &schema)?;
        node.recompute_schema().map(Transformed::yes)
    })?;
    Ok(checked.data)
}

/// `outer_schema` has the columns that a correlated subquery can read, with their new types.
fn coerce_plan(plan: LogicalPlan, outer_schema: &DFSchema) -> Result<LogicalPlan> {
    let mut node = plan.map_children(|input| coerce_plan(input, outer_schema).map(Transformed::yes))?.data;
    if let LogicalPlan::Values(values) = &mut node {
        remove_decimal_casts(values);
    }
    let mut schema = merge_schema(&node.inputs());
    schema.merge(outer_schema);
    let node = node.map_subqueries(|subquery| coerce_plan(subquery, &schema).map(Transformed::yes))?.data;

    let coerce_node = |mut expression: Expr| {
        if let Expr::OuterReferenceColumn(field, column) = &mut expression
            && let Ok(outer_field) = outer_schema.qualified_field_from_column(column)
        {
            *field = outer_field.1.clone();
        }
        coerce_operands(&mut expression, &schema)?;
        Ok(Transformed::yes(expression))
    };
    let is_projection = matches!(node, LogicalPlan::Projection(_));
    let mut node = rewrite_expressions(node, |expression| {
        let mut expression = expression.transform_up(coerce_node)?.data;
        if is_projection {
            coerce_result(&mut expression, &schema)?;
        }
        Ok(expression)
    })?;

    let keys = match &mut node {
        LogicalPlan::Union(union) => return coerce_union(&union.inputs),
        LogicalPlan::Values(values) => return coerce_values(values),
        LogicalPlan::Join(join) => join.on.as_mut_slice(),
        LogicalPlan::AsOfJoin(join) => {
            let condition = &mut *join.match_condition;
            unify_types(vec![&mut condition.left, &mut condition.right], Role::Compared, &schema)?;
            join.on.as_mut_slice()
        }
        _ => &mut [],
    };
    for (left, right) in keys {
        unify_types(vec![left, right], Role::Compared, &schema)?;
    }
    node.recompute_schema()
}

fn coerce_union(inputs: &[Arc<LogicalPlan>]) -> Result<LogicalPlan> {
    let empty_schema = DFSchema::empty();
    let mut rows = Vec::from_iter(inputs.iter().map(|input| describe_columns(input)));
    for index in 0..inputs[0].schema().fields().len() {
        let column = rows.iter_mut().filter_map(|row| row.get_mut(index)).collect();
        unify_types(column, Role::Returned, &empty_schema)?;
    }
    let mut coerced_inputs = Vec::new();
    for (input, row) in inputs.iter().zip(rows) {
        let mut fields = Vec::new();
        for ((qualifier, field), column) in input.schema().iter().zip(&row) {
            let field = field.as_ref().clone().with_data_type(column.get_type(&empty_schema)?);
            fields.push((qualifier.cloned(), Arc::new(field)));
        }
        let schema = DFSchema::new_with_metadata(fields, input.schema().metadata().clone())?;
        coerced_inputs.push(Arc::new(coerce_plan_expr_for_schema(convert_decimal_columns(input, &row)?, &schema)?));
    }
    Union::try_new_with_loose_types(coerced_inputs).map(LogicalPlan::Union)
}

/// Applies `decimal_to_double` to each column of `input` for which `coerced_columns` has a call of it. A cast to the
/// same type would round.
fn convert_decimal_columns(input: &Arc<LogicalPlan>, coerced_columns: &[Expr]) -> Result<LogicalPlan> {
    let is_converted = |column: &Expr| matches!(column, Expr::ScalarFunction(call) if call.func == *DECIMAL_TO_DOUBLE);
    if !coerced_columns.iter().any(is_converted) {
        return Ok(input.as_ref().clone());
    }
    let mut expressions = Vec::new();
    for (column, coerced_column) in input.schema().columns().into_iter().zip(coerced_columns) {
        let mut expression = Expr::Column(column.clone());
        if is_converted(coerced_column) {
            expression = DECIMAL_TO_DOUBLE.call(vec![expression]).alias_qualified(column.relation, column.name);
        }
        expressions.push(expression);
    }
    Projection::try_new(expressions, input.clone()).map(LogicalPlan::Projection)
}

/// Returns an expression with the type of each column of `plan`. It is the column's value if that is a literal.
fn describe_columns(plan: &LogicalPlan) -> Vec<Expr> {
    let describe = |(index, column)| {
        if let LogicalPlan::Projection(projection) = plan
            && let literal @ Expr::Literal(..) = Expr::clone(&projection.expr[index]).unalias_nested().data
        {
            return literal;
        }
        Expr::OuterReferenceColumn(plan.schema().field(index).clone(), column)
    };
    plan.schema().columns().into_iter().enumerate().map(describe).collect()
}

/// Removes the SQL planner's casts to a decimal column's type, whose scale of 15 would round a double. A cast that the
/// user wrote is inside a call (see `annotate_syntax`), and remains.
fn remove_decimal_casts(values: &mut Values) {
    for cell in values.values.iter_mut().flatten() {
        if let Expr::Cast(cast) = cell
            && cast.field.data_type().is_decimal()
            && cast.expr.get_type(&DFSchema::empty()).is_ok_and(|data_type| data_type.is_numeric())
        {
            *cell = std::mem::take(&mut cast.expr);
        }
    }
}

/// The SQL planner has cast each cell to its column's type already. A lossy cast is removed and chosen again.
fn coerce_values(values: &Values) -> Result<LogicalPlan> {
    let empty_schema = DFSchema::empty();
    let unalias_row = |row: &Vec<Expr>| Vec::from_iter(row.iter().cloned().map(Expr::unalias));
    let mut rows = Vec::from_iter(values.values.iter().map(unalias_row));
    for (index, field) in values.schema.fields().iter().enumerate() {
        let mut cells = Vec::from_iter(rows.iter_mut().map(|row| &mut row[index]));
        let has_long_literal = cells.iter().any(|cell| is_long_literal(cell));
        let is_lossy = |source: &DataType| match field.data_type() {
            DataType::Timestamp(TimeUnit::Nanosecond, _) => source.is_temporal(),
            _ => has_long_literal && source.is_integer(),
        };
        let has_value = cells.iter().any(|cell| cell.as_literal().is_none_or(|value| !value.is_null()));
        for cell in &mut cells {
            match &**cell {
                Expr::Literal(value, _) if value.is_null() && has_value => **cell = Expr::default(),
                Expr::Cast(cast) if is_lossy(&cast.expr.get_type(&empty_schema)?) => **cell = *cast.expr.clone(),
                _ => {}
            }
        }
        unify_types(cells, Role::Returned, &empty_schema)?;
    }
    LogicalPlanBuilder::values(rows)?.build()
}
