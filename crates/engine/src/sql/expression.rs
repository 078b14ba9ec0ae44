//! Compiles and evaluates the SQL of rules, derived columns and fixes. `cupel check` and the executors share it.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, new_null_array};
use arrow::compute::concat;
use arrow::datatypes::{DataType, FieldRef, Schema};
use chrono::{DateTime, Utc};
use cupel_common::config::Dialect;
use cupel_common::schema::{Field, FieldNaming, Type, build_arrow_schema, find_field_index};
use cupel_common::{Error, Result, catch_panic};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, DataFusionError};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{EmptyRelation, Expr, ExprSchemable, LogicalPlan, Projection};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::sql::sqlparser::ast::{self, VisitMut};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::binding::ColumnBinder;
use super::dialects::{create_parser, prepare_syntax, tokenize};
use super::errors::{create_unknown_column_error, format_root_cause};
use super::floats::normalize_columns;
use super::functions::timestamps::UTC_DATE;
use super::idioms::{SPARK_ADVICE, has_integer_division};
use super::overflow::{check_constants, enable_overflow_checks};
use super::session::SESSION_STATE;
use super::spark;

pub struct Expression {
    compiled: Arc<dyn PhysicalExpr>,
    /// The sorted, distinct `input_columns`. `compiled` is planned over only these, whatever the width of the table.
    projection: Vec<usize>,
    pub data_type: DataType,
    /// The indexes of the columns that the expression reads.
    pub input_columns: Vec<usize>,
    has_integer_division: bool,
}

impl Expression {
    /// `now` is the value of `now()`, so that every task of a run agrees on it.
    pub fn compile(sql: &str, dialect: Dialect, columns: &[Field], now: DateTime<Utc>) -> Result<Self> {
        let mut syntax = parse_expression(sql, dialect)?;
        let mut binder = ColumnBinder { columns, input_columns: Vec::new(), lambda_parameters: Vec::new() };
        if let ControlFlow::Break(error) = syntax.visit(&mut binder) {
            return Err(error);
        }
        prepare_syntax(&mut syntax, dialect)?;
        if dialect == Dialect::Spark {
            syntax = spark::wrap_number(syntax);
        }
        let input_columns = binder.input_columns;
        let mut projection = input_columns.clone();
        projection.sort_unstable();
        projection.dedup();
        let input_fields = Vec::from_iter(projection.iter().map(|&column| columns[column].clone()));
        let schema = build_arrow_schema(&input_fields, FieldNaming::Logical);
        let plan = || {
            let input_schema = Arc::new(DFSchema::try_from(schema.clone())?);
            let syntax = ast::ExprWithAlias { expr: syntax, alias: None };
            let logical = SESSION_STATE.create_logical_expr_from_sql_expr(syntax, &input_schema)?;
            let has_integer_division = has_integer_division(&logical, &input_schema);
            let compiled = plan_expression(logical, &input_schema, now)?;
            Ok(Self {
                data_type: compiled.data_type(&schema)?,
                compiled,
                projection,
                input_columns,
                has_integer_division,
            })
        };
        catch_panic(plan)
            .ok_or_else(|| Error::invalid("the expression can't be compiled"))?
            .map_err(|error| Error::invalid(format_root_cause(&error)))
    }

    /// Fails if a column of `column_type` would store a truncated quotient as though it had a fraction.
    pub fn check_division(&self, column_type: &Type) -> Result<()> {
        if self.has_integer_division
            && matches!(column_type, Type::Float | Type::Double | Type::Decimal { scale: 1.., .. })
        {
            return Err(Error::invalid(format!(
                "`/` truncates the quotient of integers, but the column is {column_type}: cast an operand to DOUBLE, \
                 or {SPARK_ADVICE}"
            )));
        }
        Ok(())
    }

    /// A row on which the expression fails is null in the result. `on_error` gets its index and the error message.
    pub fn evaluate(&self, batch: &RecordBatch, on_error: &mut dyn FnMut(usize, String)) -> Result<ArrayRef> {
        let mut results = Vec::new();
        self.evaluate_slice(&batch.project(&self.projection)?, 0, &mut results, on_error);
        Ok(concat(&Vec::from_iter(results.iter().map(|result| result as &dyn Array)))?)
    }

    /// Returns the index of the expression's only input column, if its result depends on nothing else.
    pub fn find_only_input(&self) -> Option<usize> {
        match self.projection[..] {
            [column] if !is_volatile(&self.compiled) => Some(column),
            _ => None,
        }
    }

    /// Evaluates the expression on `values` of its only input, which is `field`. Returns `None` if any of them fails.
    pub fn evaluate_values(&self, field: &FieldRef, values: &ArrayRef) -> Option<ArrayRef> {
        let batch = RecordBatch::try_new(Arc::new(Schema::new([field.clone()])), vec![values.clone()]).ok()?;
        catch_panic(|| self.compiled.evaluate(&batch)?.into_array(values.len()))?.ok()
    }

    /// Appends the values for `slice`, which starts at `first_row` of its batch, to `results`. A slice that fails is
    /// bisected until each failing row is isolated.
    fn evaluate_slice(
        &self,
        slice: &RecordBatch,
        first_row: usize,
        results: &mut Vec<ArrayRef>,
        on_error: &mut dyn FnMut(usize, String),
    ) {
        let row_count = slice.num_rows();
        match catch_panic(|| self.compiled.evaluate(slice)?.into_array(row_count)) {
            Some(Ok(values)) => results.push(values),
            _ if row_count > 1 => {
                let middle = row_count / 2;
                self.evaluate_slice(&slice.slice(0, middle), first_row, results, on_error);
                self.evaluate_slice(&slice.slice(middle, row_count - middle), first_row + middle, results, on_error);
            }
            failure => {
                results.push(new_null_array(&self.data_type, row_count));
                let message = match failure {
                    Some(Err(error)) => format_root_cause(&error),
                    _ => "a value is out of range".to_owned(),
                };
                if row_count == 1 {
                    on_error(first_row, message);
                }
            }
        }
    }
}

/// Splits `column = expression`, and returns the column's index in `columns` and the expression's text.
pub fn split_assignment<'a>(text: &'a str, columns: &[Field]) -> Result<(usize, &'a str)> {
    let (name, sql) = text.split_once('=').ok_or_else(|| Error::invalid("expected `column = expression`"))?;
    let name = name.trim().trim_matches(['"', '`']);
    let column_index = find_field_index(columns, name).ok_or_else(|| create_unknown_column_error(name, columns))?;
    Ok((column_index, sql))
}

fn parse_expression(sql: &str, dialect: Dialect) -> Result<ast::Expr> {
    let mut parser = create_parser(tokenize(sql, dialect)?, dialect);
    let syntax = parser.parse_expr().map_err(Error::invalid)?;
    parser.expect_token(&Token::EOF).map_err(Error::invalid)?;
    Ok(syntax)
}

fn plan_expression(
    logical: Expr,
    schema: &Arc<DFSchema>,
    now: DateTime<Utc>,
) -> Result<Arc<dyn PhysicalExpr>, DataFusionError> {
    let analyzed = analyze_expression(normalize_columns(logical, schema)?, schema)?;
    check_constants(&analyzed)?;
    let context = SimplifyContext::builder()
        .with_schema(schema.clone())
        .with_config_options(SESSION_STATE.config_options().clone())
        .with_query_execution_start_time(Some(now))
        .build();
    let simplified = replace_date_casts(ExprSimplifier::new(context).simplify(analyzed)?, schema)?;
    enable_overflow_checks(SESSION_STATE.create_physical_expr(simplified, schema)?)
}

/// Replaces each cast of a timestamp column to a date, which most pipelines partition by, with [`UTC_DATE`].
fn replace_date_casts(expression: Expr, schema: &DFSchema) -> Result<Expr, DataFusionError> {
    let replace_cast = |node: Expr| {
        Ok(match &node {
            Expr::Cast(cast)
                if matches!(*cast.expr, Expr::Column(_))
                    && cast.expr.get_type(schema)? == Type::Timestamp.to_arrow(FieldNaming::Logical)
                    && node.get_type(schema)? == DataType::Date32 =>
            {
                Transformed::yes(UTC_DATE.call(vec![*cast.expr.clone()]))
            }
            _ => Transformed::no(node),
        })
    };
    Ok(expression.transform_up(replace_cast)?.data)
}

/// Applies the analyzer rules of a query to one expression over `schema`.
fn analyze_expression(expression: Expr, schema: &Arc<DFSchema>) -> Result<Expr, DataFusionError> {
    let input = LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema: schema.clone() });
    let plan = LogicalPlan::Projection(Projection::try_new(vec![expression.alias("value")], Arc::new(input))?);
    let analyzed = SESSION_STATE.analyzer().execute_and_check(plan, SESSION_STATE.config_options(), |_, _| {})?;
    Ok(analyzed.expressions().remove(0).unalias_nested().data)
}
