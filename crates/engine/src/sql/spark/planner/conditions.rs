//! Comparisons, pattern matches and conditional expressions.

use arrow::datatypes::DataType;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Result, plan_err};
use datafusion::functions::core::expr_fn::{coalesce, greatest, least};
use datafusion::logical_expr::{Case, Expr, Operator, binary_expr, lit, when};

use super::value::{Value, count_nodes, list_expressions, narrow_integer_literals, unify_values};
use crate::sql::spark::errors::create_unsupported_error;
use crate::sql::spark::functions::is_fallible_kernel;
use crate::sql::spark::types::format_type;

/// A guard repeats the left operand, so a chain of guards doubles in size with each.
const MAX_GUARD_NODE_COUNT: usize = 500;

pub fn plan_comparison(operator: Operator, left: Value, right: Value) -> Result<Value> {
    let (mut operands, data_type) = unify_values(narrow_integer_literals(left, right)?.into())?;
    check_comparable(&data_type, operator == Operator::Eq || operator == Operator::NotEq)?;
    Ok(Value::boolean(binary_expr(operands.remove(0).expression, operator, operands.remove(0).expression)))
}

fn check_comparable(data_type: &DataType, is_equality: bool) -> Result<()> {
    if matches!(data_type, DataType::Map(..)) || (data_type.is_nested() && !is_equality) {
        return Err(create_unsupported_error(format!("comparing {}", format_type(data_type)), "compare its elements"));
    }
    Ok(())
}

/// The first of `values` is the operand, and the others are the list.
pub fn plan_in_list(values: Vec<Value>) -> Result<Value> {
    let (values, data_type) = unify_values(values)?;
    check_comparable(&data_type, false)?;
    let mut list = list_expressions(values);
    Ok(Value::boolean(list.remove(0).in_list(list, false)))
}

pub fn require_condition(value: Value) -> Result<Expr> {
    match value.data_type {
        DataType::Boolean | DataType::Null | DataType::Utf8 => Ok(value.cast(&DataType::Boolean)?.expression),
        _ => plan_err!("a condition must be boolean, not {}", format_type(&value.data_type)),
    }
}

/// `arguments` are each condition with its result, and then the default.
pub fn plan_case(operand: Option<Value>, mut arguments: Vec<Value>) -> Result<Value> {
    let default = arguments.pop();
    let mut conditions = Vec::new();
    let mut results = Vec::new();
    for [condition, result] in arguments.as_chunks::<2>().0.iter().cloned() {
        let condition = match &operand {
            Some(operand) => plan_comparison(Operator::Eq, operand.clone(), condition)?,
            None => condition,
        };
        conditions.push(Box::new(require_condition(condition)?));
        results.push(result);
    }
    let (results, data_type) = unify_values(results.into_iter().chain(default).collect())?;
    let mut results = Vec::from_iter(results.into_iter().map(|result| Box::new(result.expression)));
    let default = results.pop();
    Ok(Value::new(Expr::Case(Case::new(None, conditions.into_iter().zip(results).collect(), default)), data_type))
}

/// `name` is `coalesce`, `greatest` or `least`.
pub fn plan_choice(name: &str, values: Vec<Value>) -> Result<Value> {
    let (values, data_type) = unify_values(values)?;
    let function = match name {
        "greatest" => greatest,
        "least" => least,
        _ => return Ok(Value::new(coalesce(list_expressions(values)), data_type)),
    };
    // DataFusion takes -0.0 as less than 0.0.
    if data_type.is_floating() {
        return Value::call_kernel(&format!("float {name}"), values, data_type);
    }
    check_comparable(&data_type, false)?;
    Ok(Value::new(function(list_expressions(values)), data_type))
}

pub fn plan_like(text: Value, pattern: Value, escape: Option<Value>) -> Result<Value> {
    let escape = escape.as_ref().map(|escape| escape.require_string_literal("escape character")).transpose()?;
    let pattern = match (pattern.get_string_literal(), escape) {
        (None, None) => pattern.cast(&DataType::Utf8)?.expression,
        (_, escape) => {
            let Ok(escape) = escape.unwrap_or("\\").parse() else { return plan_err!("ESCAPE takes one character") };
            lit(translate_like_pattern(pattern.require_string_literal("pattern with ESCAPE")?, escape)?)
        }
    };
    Ok(Value::boolean(text.cast(&DataType::Utf8)?.expression.like(pattern)))
}

/// Returns `pattern` with a backslash as its escape character.
fn translate_like_pattern(pattern: &str, escape: char) -> Result<String> {
    let mut translation = String::new();
    let mut characters = pattern.chars();
    while let Some(mut character) = characters.next() {
        let is_escaped = character == escape;
        if is_escaped {
            match characters.next().filter(|&next| next == '%' || next == '_' || next == escape) {
                Some(next) => character = next,
                None => return plan_err!("in the LIKE pattern '{pattern}', {escape} must precede %, _ or itself"),
            }
        }
        if character == '\\' || (is_escaped && matches!(character, '%' | '_')) {
            translation.push('\\');
        }
        translation.push(character);
    }
    Ok(translation)
}

/// Spark evaluates the right operand of `AND` and `OR` only where the left one doesn't decide, which people rely on in
/// `n <> 0 AND 1 / n > 0`. DataFusion evaluates it for whole batches, so one that can fail is put in a `CASE`.
pub fn guard_right_operand(left: &Expr, right: &mut Expr, is_or: bool) -> Result<()> {
    // An equality of two columns' values may be the key of a join, and has to remain one.
    let is_join_key = matches!(right, Expr::BinaryExpr(binary)
        if binary.op == Operator::Eq && binary.left.any_column_refs() && binary.right.any_column_refs());
    let is_fallible = |node: &Expr| Ok(matches!(node, Expr::ScalarFunction(call) if is_fallible_kernel(call.name())));
    let is_subquery = |node: &Expr| Ok(matches!(node, Expr::Exists(_) | Expr::InSubquery(_) | Expr::ScalarSubquery(_)));
    if !is_join_key
        && right.exists(is_fallible)?
        && count_nodes(left) <= MAX_GUARD_NODE_COUNT
        && !left.exists(is_subquery)?
        && !right.exists(is_subquery)?
    {
        let is_undecided = if is_or { left.clone().is_not_true() } else { left.clone().is_not_false() };
        *right = when(is_undecided, std::mem::take(right)).end()?;
    }
    Ok(())
}
