//! Finds the operands that need a common type, and coerces them before DataFusion does.

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::expr_schema::cast_subquery;
use datafusion::logical_expr::{BinaryExpr, Case, Cast, Expr, ExprSchemable, Operator, Subquery, TryCast};

use super::operands::{Role, cast_operand, get_returned_arguments, get_types};
use super::{decimals, temporal};

/// Coerces the direct operands of `expression`.
pub fn coerce_operands(expression: &mut Expr, schema: &DFSchema) -> Result<()> {
    match expression {
        Expr::BinaryExpr(binary) => coerce_binary(binary, schema),
        Expr::Between(between) => {
            unify_types(vec![&mut between.expr, &mut between.low, &mut between.high], Role::Compared, schema)
        }
        Expr::InList(list) => {
            let operands = std::iter::once(&mut *list.expr).chain(&mut list.list).collect();
            unify_types(operands, Role::Compared, schema)
        }
        Expr::InSubquery(test) => coerce_subquery(&mut test.expr, &mut test.subquery, schema),
        Expr::SetComparison(test) => coerce_subquery(&mut test.expr, &mut test.subquery, schema),
        Expr::Case(case) => coerce_case(case, schema),
        Expr::Cast(Cast { expr, field }) | Expr::TryCast(TryCast { expr, field }) => {
            decimals::coerce_cast_operand(expr, field.data_type())
        }
        Expr::WindowFunction(call) if matches!(call.fun.name(), "lag" | "lead") => match &mut call.params.args[..] {
            [value, _, default] => match value.get_type(schema) {
                Ok(value_type) if value_type.is_decimal() => decimals::coerce_cast_operand(default, &value_type),
                _ => Ok(()),
            },
            _ => Ok(()),
        },
        Expr::ScalarFunction(call) if call.name() == "now" => {
            temporal::cast_now(expression);
            Ok(())
        }
        Expr::ScalarFunction(_) => coerce_call(expression, schema),
        _ => Ok(()),
    }
}

/// Coerces an expression whose value is a column of the result.
pub fn coerce_result(expression: &mut Expr, schema: &DFSchema) -> Result<()> {
    match expression {
        Expr::Alias(alias) => coerce_result(&mut alias.expr, schema),
        _ => unify_types(vec![expression], Role::Returned, schema),
    }
}

pub fn unify_types(mut operands: Vec<&mut Expr>, role: Role, schema: &DFSchema) -> Result<()> {
    let Some(types) = get_types(&operands, schema) else { return Ok(()) };
    if types.iter().any(DataType::is_temporal) {
        temporal::unify_types(&mut operands, &types, role);
        return Ok(());
    }
    decimals::unify_types(&mut operands, &types, role, schema)
}

fn coerce_call(expression: &mut Expr, schema: &DFSchema) -> Result<()> {
    let Expr::ScalarFunction(call) = expression else { return Ok(()) };
    let name = call.func.name();
    temporal::validate_arguments(name, &call.args, schema)?;
    temporal::coerce_arguments(name, &mut call.args, schema);
    match name {
        "timezone" => {
            temporal::cast_at_time_zone(expression, schema);
            Ok(())
        }
        // DataFusion would convert it to a double.
        "trunc" if matches!(call.args.first().map(|value| value.get_type(schema)), Some(Ok(DataType::Int64))) => {
            cast_operand(&mut call.args[0], DataType::Decimal128(19, 0));
            Ok(())
        }
        "abs" | "ceil" | "floor" | "round" | "trunc" => {
            unify_types(call.args.iter_mut().take(1).collect(), Role::Returned, schema)
        }
        _ => unify_types(get_returned_arguments(name, &mut call.args), Role::Returned, schema),
    }
}

fn coerce_binary(binary: &mut BinaryExpr, schema: &DFSchema) -> Result<()> {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    let operator = binary.op;
    let mut operands = [&mut *binary.left, &mut *binary.right];
    if matches!(operator, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom) {
        return unify_types(operands.into(), Role::Compared, schema);
    }
    if !operator.is_numerical_operators() {
        return Ok(());
    }
    let Some(types) = get_types(&operands, schema) else { return Ok(()) };
    if types.iter().any(DataType::is_temporal) {
        let [left, right] = &mut operands;
        temporal::coerce_arithmetic(left, &types[0], right, &types[1]);
        temporal::coerce_arithmetic(right, &types[1], left, &types[0]);
    } else if types.iter().any(DataType::is_decimal) {
        decimals::coerce_arithmetic(operands, operator, schema)?;
    }
    Ok(())
}

fn coerce_case(case: &mut Case, schema: &DFSchema) -> Result<()> {
    let (mut conditions, mut results): (Vec<_>, Vec<_>) =
        case.when_then_expr.iter_mut().map(|(condition, result)| (&mut **condition, &mut **result)).unzip();
    if let Some(operand) = &mut case.expr {
        conditions.insert(0, operand);
        unify_types(conditions, Role::Compared, schema)?;
    }
    results.extend(case.else_expr.as_deref_mut());
    unify_types(results, Role::Returned, schema)
}

fn coerce_subquery(operand: &mut Expr, subquery: &mut Subquery, schema: &DFSchema) -> Result<()> {
    if subquery.subquery.schema().fields().len() != 1 {
        return Ok(());
    }
    let mut column = Expr::ScalarSubquery(subquery.clone());
    unify_types(vec![operand, &mut column], Role::Compared, schema)?;
    *subquery = cast_subquery(subquery.clone(), &column.get_type(schema)?)?;
    Ok(())
}
