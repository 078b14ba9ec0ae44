//! Coercion of decimals. A literal such as `1.1` is a double, but beside a decimal it is the decimal with the same digits.

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, DataType};
use datafusion::common::{DFSchema, DataFusionError, Result, plan_datafusion_err};
use datafusion::logical_expr::{Expr, ExprSchemable, Operator};

use super::functions::numbers::DECIMAL_TO_DOUBLE;
use super::literals::{Number, is_long_literal};
use super::operands::{Role, cast_operand};

/// Decimals with at most this many digits convert to distinct doubles.
const DOUBLE_PRECISION: i64 = f64::DIGITS as i64;
const NARROW_PRECISION: i64 = DECIMAL128_MAX_PRECISION as i64;
const WIDE_PRECISION: i64 = DECIMAL256_MAX_PRECISION as i64;

/// The digit counts of a decimal type, on each side of the point.
#[derive(Clone, Copy, Default)]
struct Digits {
    integer: i64,
    scale: i64,
}

impl Digits {
    fn from_type(data_type: &DataType) -> Option<Self> {
        let (precision, scale) = match *data_type {
            DataType::Decimal128(precision, scale) | DataType::Decimal256(precision, scale) => (precision, scale),
            DataType::Int8 | DataType::UInt8 => (3, 0),
            DataType::Int16 | DataType::UInt16 => (5, 0),
            DataType::Int32 | DataType::UInt32 => (10, 0),
            DataType::Int64 | DataType::UInt64 => (20, 0),
            DataType::Null => (0, 0),
            _ => return None,
        };
        Some(Self { integer: i64::from(precision) - i64::from(scale), scale: scale.max(0).into() })
    }

    fn from_number(number: &Number) -> Self {
        Self { integer: number.count_integer_digits(), scale: number.get_scale() }
    }

    fn merge(self, other: Self) -> Self {
        Self { integer: self.integer.max(other.integer), scale: self.scale.max(other.scale) }
    }

    fn get_precision(self) -> i64 {
        self.integer + self.scale
    }

    fn to_wide_type(self) -> DataType {
        DataType::Decimal256(self.get_precision().clamp(1, WIDE_PRECISION) as u8, self.scale.min(WIDE_PRECISION) as i8)
    }
}

/// Makes the literals among `operands` exact, and gives all operands a type that holds each of them. `types` has the
/// type of each operand.
pub fn unify_types(operands: &mut [&mut Expr], types: &[DataType], role: Role, schema: &DFSchema) -> Result<()> {
    let has_decimal = types.iter().any(DataType::is_decimal);
    let needs_exact_literals = needs_exact_literals(operands, types, role);
    if role == Role::Returned && is_float_result(operands, types, needs_exact_literals) {
        unify_returned_floats(operands, types);
        return Ok(());
    }
    if !needs_exact_literals {
        return Ok(());
    }
    let numbers = Vec::from_iter(operands.iter().map(|operand| get_number(operand, role)));
    let is_too_long = |number: &Number| number.get_precision() > WIDE_PRECISION;
    if role == Role::Returned && !has_decimal && numbers.iter().flatten().any(is_too_long) {
        return Ok(());
    }
    let mut computed_types = Vec::new();
    for (operand, number) in operands.iter_mut().zip(&numbers) {
        if number.is_none() {
            convert_constant(operand)?;
            computed_types.push(operand.get_type(schema)?);
        }
    }
    match merge_types(&computed_types) {
        Some(digits) => convert_literals(operands, numbers, role, digits, &computed_types),
        None if role == Role::Compared => unify_compared_floats(operands, types, &computed_types),
        None => Ok(()),
    }
}

/// Replaces each operand that has a value in `numbers` with a decimal literal. The other operands have
/// `computed_types`, all of which fit in `computed_digits`.
fn convert_literals(
    operands: &mut [&mut Expr],
    numbers: Vec<Option<Number>>,
    role: Role,
    computed_digits: Digits,
    computed_types: &[DataType],
) -> Result<()> {
    // Clamping keeps the order between a literal and a computed operand, but not between two literals.
    let compares_literals = numbers[0].is_some() && numbers[1..].iter().any(Option::is_some);
    let is_clamped = role == Role::Compared && !compares_literals && computed_digits.get_precision() > 0;
    let mut common_digits = computed_digits;
    for (operand, number) in operands.iter_mut().zip(numbers) {
        let Some(mut number) = number else { continue };
        if is_clamped {
            number = number.clamp_digits(computed_digits.integer, computed_digits.scale);
        }
        match number.to_decimal_literal() {
            Some(literal) => **operand = literal,
            None if computed_types.iter().any(DataType::is_decimal) => return Err(create_length_error(&number)),
            None => continue,
        }
        common_digits = common_digits.merge(Digits::from_number(&number));
    }
    let is_widened_by_literal = common_digits.get_precision() > computed_digits.get_precision();
    if common_digits.get_precision() > NARROW_PRECISION && (role == Role::Compared || is_widened_by_literal) {
        for operand in operands {
            cast_operand(operand, common_digits.to_wide_type());
        }
    }
    Ok(())
}

fn needs_exact_literals(operands: &[&mut Expr], types: &[DataType], role: Role) -> bool {
    if types.iter().any(DataType::is_decimal) || operands.iter().any(|operand| is_long_literal(operand)) {
        return true;
    }
    // An integer would be compared as a double, in which adjacent integers can be equal.
    let is_large = |operand: &&mut Expr| {
        Number::from_expression(operand).is_some_and(|number| number.count_integer_digits() > DOUBLE_PRECISION)
    };
    role == Role::Compared
        && types.iter().any(DataType::is_floating)
        && types.iter().any(DataType::is_integer)
        && operands.iter().any(is_large)
}

/// Returns the value of a numeric literal. A compared string counts as one, since DataFusion would round it to the
/// scale of the decimal.
fn get_number(operand: &Expr, role: Role) -> Option<Number> {
    match operand.as_literal().and_then(|value| value.try_as_str()?) {
        Some(text) if role == Role::Compared => Number::parse(text.trim()),
        _ => Number::from_expression(operand),
    }
}

/// Returns `None` unless every type is a decimal or an integer.
fn merge_types(types: &[DataType]) -> Option<Digits> {
    types.iter().try_fold(Digits::default(), |merged, data_type| Some(merged.merge(Digits::from_type(data_type)?)))
}

/// Returns whether an expression that returns one of `operands` has a floating-point type. A constant doesn't count as
/// a float if `needs_exact_literals`, since it then becomes a decimal.
fn is_float_result(operands: &[&mut Expr], types: &[DataType], needs_exact_literals: bool) -> bool {
    let is_constant = |operand: &Expr| Number::from_expression(operand).is_some() || is_exact_constant(operand);
    let mut floats = operands.iter().zip(types).filter(|(_, data_type)| data_type.is_floating());
    floats.any(|(operand, _)| !needs_exact_literals || !is_constant(operand))
}

/// Converts the numbers among `operands` to floats. With a decimal among them, DataFusion would choose a decimal with a
/// scale of 15, in which 1e-20 is zero.
fn unify_returned_floats(operands: &mut [&mut Expr], types: &[DataType]) {
    let needs_double = types.iter().any(|data_type| data_type.is_decimal() || *data_type == DataType::Float64);
    let Some(float_type) = types.iter().find(|data_type| data_type.is_floating()) else { return };
    let common_type = if needs_double { &DataType::Float64 } else { float_type };
    for (operand, data_type) in operands.iter_mut().zip(types) {
        if data_type.is_decimal() {
            **operand = DECIMAL_TO_DOUBLE.call(vec![std::mem::take(*operand)]);
        } else if data_type.is_integer() || (needs_double && *data_type == DataType::Float32) {
            // DataFusion would add this cast too, but only after an enclosing expression has read the result's type.
            cast_operand(operand, common_type.clone());
        }
    }
}

/// DataFusion compares a decimal with a double as `decimal(30,15)`, in which 1e-20 is zero and 1e20 is an error.
fn unify_compared_floats(operands: &mut [&mut Expr], types: &[DataType], computed_types: &[DataType]) -> Result<()> {
    let is_numeric = types.iter().all(|data_type| data_type.is_numeric() || data_type.is_null());
    if !is_numeric || !types.iter().any(DataType::is_decimal) {
        return Ok(());
    }
    let fits_double = |data_type: &DataType| match Digits::from_type(data_type) {
        Some(digits) => digits.get_precision() <= DOUBLE_PRECISION,
        None => *data_type == DataType::Float64,
    };
    let common_type = if computed_types.iter().all(fits_double) {
        DataType::Float64
    } else {
        Digits { integer: NARROW_PRECISION, scale: NARROW_PRECISION }.to_wide_type()
    };
    for operand in operands {
        coerce_cast_operand(operand, &common_type)?;
        cast_operand(operand, common_type.clone());
    }
    Ok(())
}

/// Coerces the operands of an arithmetic operator, of which at least one is a decimal.
pub fn coerce_arithmetic(mut operands: [&mut Expr; 2], operator: Operator, schema: &DFSchema) -> Result<()> {
    let has_long_literal = operands.iter().any(|operand| is_long_literal(operand));
    for operand in &mut operands {
        convert_constant(operand)?;
    }
    let left_type = operands[0].get_type(schema)?;
    let right_type = operands[1].get_type(schema)?;
    let (Some(left), Some(right)) = (Digits::from_type(&left_type), Digits::from_type(&right_type)) else {
        return Ok(());
    };
    let is_wide = |data_type: &DataType| matches!(data_type, DataType::Decimal256(..));
    let needs_wide_type = is_wide(&left_type) != is_wide(&right_type)
        || (has_long_literal && left.get_precision() + right.get_precision() >= NARROW_PRECISION)
        || (operator == Operator::Multiply && left.scale + right.scale > NARROW_PRECISION);
    if needs_wide_type {
        cast_operand(operands[0], left.to_wide_type());
        cast_operand(operands[1], right.to_wide_type());
    }
    Ok(())
}

/// Makes a literal exact before it is cast to `target_type`.
pub fn coerce_cast_operand(operand: &mut Expr, target_type: &DataType) -> Result<()> {
    let Some(mut number) = Number::from_expression(operand) else { return Ok(()) };
    if target_type.is_floating() || !(target_type.is_decimal() || is_long_literal(operand)) {
        return Ok(());
    }
    if let Some(digits) = Digits::from_type(target_type)
        && number.get_precision() > WIDE_PRECISION
    {
        // The first digit beyond the scale decides the rounding.
        number = number.clamp_digits(digits.integer, digits.scale + 1);
    }
    *operand = number.to_decimal_literal().ok_or_else(|| create_length_error(&number))?;
    Ok(())
}

/// Converts a floating-point literal to a decimal, and likewise a sum, difference or product of literals.
fn convert_constant(operand: &mut Expr) -> Result<()> {
    if !is_exact_constant(operand) {
        return Ok(());
    }
    if let Expr::BinaryExpr(binary) = operand {
        convert_constant(&mut binary.left)?;
        convert_constant(&mut binary.right)?;
    } else if let Some(number) = Number::from_expression(operand)
        && operand.get_type(&DFSchema::empty())?.is_floating()
    {
        *operand = number.to_decimal_literal().ok_or_else(|| create_length_error(&number))?;
    }
    Ok(())
}

/// Returns whether `operand` is a literal that converts to a decimal, or a sum, difference or product of such literals.
/// A short literal beyond the range of `decimal(38)`, such as `1e300`, is meant as a double.
fn is_exact_constant(operand: &Expr) -> bool {
    match operand {
        Expr::BinaryExpr(binary) => {
            matches!(binary.op, Operator::Plus | Operator::Minus | Operator::Multiply)
                && is_exact_constant(&binary.right)
                && is_exact_constant(&binary.left)
        }
        _ => {
            is_long_literal(operand)
                || Number::from_expression(operand).is_some_and(|number| number.get_precision() <= NARROW_PRECISION)
        }
    }
}

fn create_length_error(number: &Number) -> DataFusionError {
    plan_datafusion_err!(
        "a numeric literal has {} digits, but a decimal holds at most {WIDE_PRECISION}; shorten it, or cast it to DOUBLE",
        number.get_precision()
    )
}
