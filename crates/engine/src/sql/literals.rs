//! The exact value of a numeric literal.
//!
//! DataFusion parses `1.1` as a double, whose shortest text is the literal again. That fails for a *long* literal, with
//! more digits than a double has. So before planning, a long literal becomes a call of `long_literal('text')`. The call
//! is a double too, until an analyzer rule replaces it.

use std::sync::{Arc, LazyLock};

use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, DataType, i256};
use datafusion::common::{Result, ScalarValue, plan_datafusion_err};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, lit,
};
use datafusion::sql::sqlparser::ast;

const LONG_LITERAL_NAME: &str = "long_literal";

pub static LONG_LITERAL: LazyLock<Arc<ScalarUDF>> = LazyLock::new(|| {
    let signature = Signature::exact(vec![DataType::Utf8], Volatility::Immutable);
    Arc::new(LongLiteral { signature }.into())
});

/// The number `digits * 10^exponent`.
#[derive(Clone, Debug, PartialEq)]
pub struct Number {
    is_negative: bool,
    /// Without leading or trailing zeros, and so empty for zero.
    digits: String,
    exponent: i64,
}

impl Number {
    pub fn parse(text: &str) -> Option<Self> {
        let is_negative = text.starts_with('-');
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let (integer, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let digits = format!("{integer}{fraction}");
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let exponent = i64::from(exponent.parse::<i32>().ok()?) - fraction.len() as i64;
        Some(Self::new(is_negative, &digits, exponent))
    }

    fn new(is_negative: bool, digits: &str, exponent: i64) -> Self {
        let digits = digits.trim_start_matches('0');
        let significant = digits.trim_end_matches('0');
        if significant.is_empty() {
            return Self { is_negative: false, digits: String::new(), exponent: 0 };
        }
        let trailing_zero_count = (digits.len() - significant.len()) as i64;
        Self { is_negative, digits: significant.to_owned(), exponent: exponent + trailing_zero_count }
    }

    /// Returns the value of an integer or floating-point literal, or of its negation.
    pub fn from_expression(expression: &Expr) -> Option<Self> {
        match expression {
            Expr::Literal(ScalarValue::Int64(Some(value)), _) => Self::parse(&value.to_string()),
            Expr::Literal(ScalarValue::UInt64(Some(value)), _) => Self::parse(&value.to_string()),
            Expr::Literal(ScalarValue::Float64(Some(value)), _) => Self::parse(&format!("{value:e}")),
            Expr::Negative(operand) => {
                let number = Self::from_expression(operand)?;
                Some(Self::new(!number.is_negative, &number.digits, number.exponent))
            }
            _ => Self::parse(get_long_literal_text(expression)?),
        }
    }

    pub fn count_integer_digits(&self) -> i64 {
        (self.digits.len() as i64 + self.exponent).max(0)
    }

    pub fn get_scale(&self) -> i64 {
        (-self.exponent).max(0)
    }

    pub fn get_precision(&self) -> i64 {
        (self.count_integer_digits() + self.get_scale()).max(1)
    }

    /// Returns a number with at most one more digit on each side of the point than the given decimal type. It compares
    /// with every value of that type as `self` does.
    pub fn clamp_digits(&self, integer_digit_count: i64, scale: i64) -> Self {
        if self.count_integer_digits() > integer_digit_count {
            return Self::new(self.is_negative, "1", integer_digit_count);
        }
        let excess_digit_count = self.get_scale() - scale;
        if excess_digit_count <= 0 {
            return self.clone();
        }
        let kept_digits = &self.digits[..self.digits.len().saturating_sub(excess_digit_count as usize)];
        Self::new(self.is_negative, &format!("{kept_digits}1"), -scale - 1)
    }

    /// Returns a literal of the narrowest decimal type, or `None` if the number has more than 76 digits.
    pub fn to_decimal_literal(&self) -> Option<Expr> {
        let precision = u8::try_from(self.get_precision()).ok().filter(|&count| count <= DECIMAL256_MAX_PRECISION)?;
        let scale = self.get_scale() as i8;
        let sign = if self.is_negative { "-" } else { "" };
        let zeros = "0".repeat(self.exponent.max(0) as usize);
        let unscaled = i256::from_string(&format!("{sign}0{}{zeros}", self.digits))?;
        if precision <= DECIMAL128_MAX_PRECISION {
            Some(lit(ScalarValue::Decimal128(unscaled.to_i128(), precision, scale)))
        } else {
            Some(lit(ScalarValue::Decimal256(Some(unscaled), precision, scale)))
        }
    }
}

pub fn is_long_literal(expression: &Expr) -> bool {
    match expression {
        Expr::Negative(operand) => is_long_literal(operand),
        _ => get_long_literal_text(expression).is_some(),
    }
}

/// Returns the double nearest to `expression`, if that is a call of `long_literal`.
pub fn round_long_literal(expression: &Expr) -> Option<Expr> {
    get_long_literal_text(expression)?.parse::<f64>().ok().map(lit)
}

fn get_long_literal_text(expression: &Expr) -> Option<&str> {
    match expression {
        Expr::ScalarFunction(call) if call.name() == LONG_LITERAL_NAME => {
            call.args.first()?.as_literal()?.try_as_str()?
        }
        _ => None,
    }
}

/// Returns the text of `node`, if it is a long literal.
pub fn get_long_number_text(node: &ast::Expr) -> Option<String> {
    get_number_text(node).filter(|text| is_rounded_by_parser(text))
}

fn get_number_text(node: &ast::Expr) -> Option<String> {
    let (sign, operand) = match node {
        ast::Expr::UnaryOp { op: ast::UnaryOperator::Minus, expr } => ("-", &**expr),
        _ => ("", node),
    };
    match operand {
        ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::Number(text, _), .. }) => {
            Some(format!("{sign}{}", text.replace('_', "")))
        }
        _ => None,
    }
}

fn is_rounded_by_parser(text: &str) -> bool {
    if text.parse::<i64>().is_ok() || text.parse::<u64>().is_ok() {
        return false;
    }
    text.parse::<f64>().is_ok_and(|double| is_rounded(text, double))
}

/// Returns whether `text` is a number that differs from the shortest text of `double`.
pub fn is_rounded(text: &str, double: f64) -> bool {
    Number::parse(text).is_some_and(|number| Number::parse(&format!("{double:e}")) != Some(number))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct LongLiteral {
    signature: Signature,
}

impl ScalarUDFImpl for LongLiteral {
    fn name(&self) -> &str {
        LONG_LITERAL_NAME
    }

    fn schema_name(&self, arguments: &[Expr]) -> Result<String> {
        let text = arguments.first().and_then(|argument| argument.as_literal()?.try_as_str()?);
        Ok(text.unwrap_or(LONG_LITERAL_NAME).to_owned())
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Float64)
    }

    fn invoke_with_args(&self, arguments: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let text = arguments.args.first().ok_or_else(|| plan_datafusion_err!("{LONG_LITERAL_NAME} takes a string"))?;
        text.cast_to(&DataType::Float64, None)
    }
}
