//! Refuses what only makes sense as Spark SQL, and has another value in DataFusion's dialect.

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawFieldAccessExpr, RawScalarExpr};
use datafusion::logical_expr::{Expr, ExprSchemable, GetFieldAccess, Operator};

pub const SPARK_ADVICE: &str = "for Spark SQL, set `dialect: spark`";

#[derive(Debug)]
pub struct IdiomPlanner;

impl ExprPlanner for IdiomPlanner {
    fn plan_field_access(
        &self,
        access: RawFieldAccessExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawFieldAccessExpr>> {
        if let GetFieldAccess::ListIndex { key } = &access.field_access
            && get_integer_literal(key) == Some(0)
            && matches!(access.expr.get_type(schema), Ok(DataType::List(_)))
        {
            return plan_err!("the index 0 is always NULL, since an array starts at 1; {SPARK_ADVICE}");
        }
        Ok(PlannerResult::Original(access))
    }

    fn plan_substring(&self, arguments: Vec<Expr>) -> Result<PlannerResult<Vec<Expr>>> {
        check_substring_start(&arguments)?;
        Ok(PlannerResult::Original(arguments))
    }

    fn plan_scalar(&self, call: RawScalarExpr, _: &DFSchema) -> Result<PlannerResult<RawScalarExpr>> {
        if call.func.name() == "substr" {
            check_substring_start(&call.args)?;
        }
        Ok(PlannerResult::Original(call))
    }
}

fn get_integer_literal(expression: &Expr) -> Option<i64> {
    if let Some(&ScalarValue::Int64(value)) = expression.as_literal() { value } else { None }
}

fn check_substring_start(arguments: &[Expr]) -> Result<()> {
    if arguments.get(1).and_then(get_integer_literal).is_some_and(|start| start < 0) {
        return plan_err!("a negative start of `substring` doesn't count from the end: use right, or {SPARK_ADVICE}");
    }
    Ok(())
}

/// Returns whether the value of `expression` is, or is arithmetic on, a truncated quotient of integers.
pub fn has_integer_division(expression: &Expr, schema: &DFSchema) -> bool {
    match expression {
        Expr::Alias(alias) => has_integer_division(&alias.expr, schema),
        Expr::BinaryExpr(binary) if binary.op.is_numerical_operators() => {
            let is_integer = || expression.get_type(schema).is_ok_and(|data_type| data_type.is_integer());
            (binary.op == Operator::Divide && is_integer())
                || [&binary.left, &binary.right].into_iter().any(|operand| has_integer_division(operand, schema))
        }
        Expr::Case(case) => {
            let mut results = case.when_then_expr.iter().map(|(_, result)| result).chain(&case.else_expr);
            results.any(|result| has_integer_division(result, schema))
        }
        Expr::ScalarFunction(call) if matches!(call.name(), "coalesce" | "round") => {
            call.args.first().is_some_and(|argument| has_integer_division(argument, schema))
        }
        _ => false,
    }
}
