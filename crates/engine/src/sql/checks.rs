//! Replaces the casts, operators and calls that would give a wrong value. No replacement changes a type.

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, DataType};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::{Cast, Expr, ExprSchemable, Operator, TryCast, cast, lit};

use super::floats::{normalize_result, remove_normalization};
use super::functions::numbers::{CHECK_PRECISION, NORMALIZE_NAN};
use super::functions::shifts::{SHIFT_LEFT, SHIFT_RIGHT};
use super::functions::timestamps::{
    DAYS_TO_DATE, TO_TIMESTAMP, TO_TIMESTAMP_SECONDS, TRY_DAYS_TO_DATE, TRY_TO_TIMESTAMP,
};
use super::literals::round_long_literal;
use super::operands::cast_operand;
use super::ordering::rewrite_call_order;

/// Checks the root of `expression`, whose operands are coerced and checked already.
pub fn add_checks(mut expression: Expr, schema: &DFSchema) -> Result<Expr> {
    if let Some(double) = round_long_literal(&expression) {
        return Ok(double);
    }
    rewrite_call_order(&mut expression, schema)?;
    check_operation(normalize_result(expression, schema)?, schema)
}

fn check_operation(mut expression: Expr, schema: &DFSchema) -> Result<Expr> {
    match &mut expression {
        Expr::Cast(Cast { expr, field }) => convert_cast_operand(expr, field.data_type(), false, schema)?,
        Expr::TryCast(TryCast { expr, field }) => convert_cast_operand(expr, field.data_type(), true, schema)?,
        // A minus sign has no checked form, but a subtraction does.
        Expr::Negative(operand) => {
            let data_type = operand.get_type(schema)?;
            if data_type.is_signed_integer() {
                return Ok(lit(ScalarValue::new_zero(&data_type)?) - std::mem::take(&mut **operand));
            }
        }
        Expr::BinaryExpr(binary) if binary.op.is_numerical_operators() => return check_arithmetic(expression, schema),
        Expr::BinaryExpr(binary) if matches!(binary.op, Operator::BitwiseShiftLeft | Operator::BitwiseShiftRight) => {
            let function = if binary.op == Operator::BitwiseShiftLeft { &SHIFT_LEFT } else { &SHIFT_RIGHT };
            return Ok(function.call(vec![std::mem::take(&mut binary.left), std::mem::take(&mut binary.right)]));
        }
        Expr::ScalarFunction(call) if call.name() == "from_unixtime" => {
            let timestamp = TO_TIMESTAMP_SECONDS.call(call.args[..1].to_vec());
            return Ok(cast(timestamp, expression.get_type(schema)?));
        }
        Expr::ScalarFunction(call) if call.name() == "to_unixtime" => {
            if let Some(value) = call.args.first()
                && value.get_type(schema)?.is_string()
            {
                call.args = vec![TO_TIMESTAMP_SECONDS.call(std::mem::take(&mut call.args))];
            }
        }
        Expr::ScalarFunction(call) if call.name() == "to_date" => {
            if let [value] = &mut call.args[..] {
                convert_cast_operand(value, &DataType::Date32, false, schema)?;
            }
        }
        _ => {}
    }
    Ok(expression)
}

fn convert_cast_operand(operand: &mut Expr, target_type: &DataType, is_try: bool, schema: &DFSchema) -> Result<()> {
    let function = match target_type {
        // Arrow takes a number as a count of the target's units.
        DataType::Timestamp(..) if is_try => &TRY_TO_TIMESTAMP,
        DataType::Timestamp(..) => &TO_TIMESTAMP,
        // Arrow accepts a date that its functions then take as null, or format as an error message.
        DataType::Date32 if is_try => &TRY_DAYS_TO_DATE,
        DataType::Date32 => &DAYS_TO_DATE,
        // Arrow multiplies by a power of ten, and the rounding error of that product becomes digits of the decimal.
        _ if target_type.is_decimal() && operand.get_type(schema)?.is_floating() => {
            cast_operand(operand, DataType::Utf8);
            return Ok(());
        }
        _ => return Ok(()),
    };
    if operand.get_type(schema)?.is_numeric() {
        *operand = function.call(vec![std::mem::take(operand)]);
    }
    Ok(())
}

/// Normalizes the NaN of a floating-point result, and checks the precision of a decimal one.
fn check_arithmetic(mut expression: Expr, schema: &DFSchema) -> Result<Expr> {
    if let Expr::BinaryExpr(binary) = &mut expression {
        remove_normalization(&mut binary.left);
        remove_normalization(&mut binary.right);
    }
    Ok(match expression.get_type(schema)? {
        DataType::Decimal128(DECIMAL128_MAX_PRECISION, _) | DataType::Decimal256(DECIMAL256_MAX_PRECISION, _) => {
            check_precision(expression)
        }
        data_type if data_type.is_floating() => NORMALIZE_NAN.call(vec![expression]),
        _ => expression,
    })
}

/// Arrow fails where a decimal overflows its 128 or 256 bits, but not where it only exceeds the largest precision.
fn check_precision(mut expression: Expr) -> Expr {
    // An intermediate result is exact even so. One check at the root keeps a long chain flat when it is serialized.
    if let Expr::BinaryExpr(binary) = &mut expression
        && let Expr::ScalarFunction(call) = &mut *binary.left
        && call.func == *CHECK_PRECISION
    {
        *binary.left = call.args.remove(0);
    }
    CHECK_PRECISION.call(vec![expression])
}
