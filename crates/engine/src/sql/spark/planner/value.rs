//! An expression with its Spark type, and the casts between types.

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, Result, ScalarValue, plan_datafusion_err};
use datafusion::logical_expr::{Expr, ExprSchemable, cast, lit};

use crate::sql::spark::errors::create_unsupported_error;
use crate::sql::spark::functions::{cast_array, find_kernel};
use crate::sql::spark::types::{can_cast, find_common_type, format_type, is_datetime, normalize_type};

#[derive(Clone)]
pub struct Value {
    pub expression: Expr,
    pub data_type: DataType,
}

impl Value {
    pub fn new(expression: Expr, data_type: DataType) -> Self {
        Self { expression, data_type }
    }

    pub fn boolean(expression: Expr) -> Self {
        Self::new(expression, DataType::Boolean)
    }

    pub fn literal(value: impl Into<ScalarValue>) -> Self {
        let value = value.into();
        Self { data_type: value.data_type(), expression: lit(value) }
    }

    pub fn from_expression(expression: Expr, schema: &DFSchema) -> Result<Self> {
        let actual_type = expression.get_type(schema).or_else(|_| get_type_after_join(&expression, schema))?;
        let data_type = normalize_type(&actual_type);
        Ok(Self::new(
            if actual_type == data_type { expression } else { cast(expression, data_type.clone()) },
            data_type,
        ))
    }

    /// Calls the kernel `name`, whose last argument is a null of its return type.
    pub fn call_kernel(name: &str, arguments: impl IntoIterator<Item = Self>, data_type: DataType) -> Result<Self> {
        let typed_null = lit(ScalarValue::try_from(&data_type)?);
        let arguments = arguments.into_iter().map(|argument| argument.expression).chain([typed_null]);
        Ok(Self::new(find_kernel(name)?.call(arguments.collect()), data_type))
    }

    pub fn get_string_literal(&self) -> Option<&str> {
        self.expression.as_literal()?.try_as_str()?
    }

    /// `usage` names what takes the value, for the error message.
    pub fn require_string_literal(&self, usage: &str) -> Result<&str> {
        self.get_string_literal()
            .ok_or_else(|| create_unsupported_error(format!("a computed {usage}"), "write a string literal"))
    }

    pub fn get_integer_literal(&self) -> Option<i64> {
        match *self.expression.as_literal()? {
            ScalarValue::Int16(value) => value.map(i64::from),
            ScalarValue::Int32(value) => value.map(i64::from),
            ScalarValue::Int64(value) => value,
            _ => None,
        }
    }

    /// Applies `CAST`. A literal is cast at once, so that an invalid one is reported before any row is read.
    pub fn cast(self, target: &DataType) -> Result<Self> {
        match self.expression.as_literal() {
            Some(literal) if self.data_type != *target && can_cast(&self.data_type, target) => {
                Ok(Self::literal(ScalarValue::try_from_array(&cast_array(&literal.to_array()?, target, false)?, 0)?))
            }
            _ => self.cast_with_kernel("cast", target),
        }
    }

    pub fn cast_with_kernel(self, kernel_name: &str, target: &DataType) -> Result<Self> {
        let source = &self.data_type;
        if source == target {
            return Ok(self);
        }
        if !can_cast(source, target) {
            let construct = format!("a cast of {} to {}", format_type(source), format_type(target));
            return Err(create_unsupported_error(construct, "convert the value with a function"));
        }
        if is_native_cast(source, target) {
            return Ok(Self::new(cast(self.expression, target.clone()), target.clone()));
        }
        Self::call_kernel(kernel_name, [self], target.clone())
    }
}

/// Returns the type of `expression`, taking an unqualified name that several tables have with one type as the first.
/// DataFusion resolves such a name later if it is in `USING`, and else reports it as ambiguous.
fn get_type_after_join(expression: &Expr, schema: &DFSchema) -> Result<DataType> {
    let qualified = expression.clone().transform_up(|node| {
        let Expr::Column(Column { relation: None, name, .. }) = &node else { return Ok(Transformed::no(node)) };
        match &schema.qualified_fields_with_unqualified_name(name)[..] {
            [first, others @ ..] if others.iter().all(|other| other.1.data_type() == first.1.data_type()) => {
                Ok(Transformed::yes(Expr::Column(Column::new(first.0.cloned(), name))))
            }
            _ => Ok(Transformed::no(node)),
        }
    });
    qualified?.data.get_type(schema)
}

/// Returns whether DataFusion's cast can't fail and has Spark's value. Its optimizer sees through such a cast.
fn is_native_cast(source: &DataType, target: &DataType) -> bool {
    let is_wider = find_common_type(source, target).as_ref() == Some(target);
    match target {
        DataType::Float64 => source.is_integer() || source.is_floating(),
        DataType::Date32 => is_datetime(source),
        DataType::Decimal128(..38, _) => is_wider && source.is_numeric(),
        _ => is_wider && source.is_integer() && target.is_integer(),
    }
}

pub fn find_type_of_all<'a>(types: impl IntoIterator<Item = &'a DataType>) -> Result<DataType> {
    types.into_iter().try_fold(DataType::Null, |common_type, data_type| {
        find_common_type(&common_type, data_type).ok_or_else(|| {
            let names = [&common_type, data_type].map(format_type);
            plan_datafusion_err!("{} and {} have no common type; cast one of them", names[0], names[1])
        })
    })
}

/// Casts `values` to their least common type, and returns that too.
pub fn unify_values(values: Vec<Value>) -> Result<(Vec<Value>, DataType)> {
    let common_type = find_type_of_all(values.iter().map(|value| &value.data_type))?;
    Ok((values.into_iter().map(|value| value.cast(&common_type)).collect::<Result<_>>()?, common_type))
}

/// Gives an integer literal beside a decimal only the digits that it has, as Spark does for a binary operator.
pub fn narrow_integer_literals(left: Value, right: Value) -> Result<[Value; 2]> {
    let has_decimal = left.data_type.is_decimal() || right.data_type.is_decimal();
    let narrow_literal = |value: Value| match value.get_integer_literal() {
        Some(integer) if has_decimal => {
            value.cast(&DataType::Decimal128(integer.unsigned_abs().to_string().len() as u8, 0))
        }
        _ => Ok(value),
    };
    Ok([narrow_literal(left)?, narrow_literal(right)?])
}

pub fn list_expressions(values: Vec<Value>) -> Vec<Expr> {
    values.into_iter().map(|value| value.expression).collect()
}

pub fn count_nodes(expression: &Expr) -> usize {
    let mut node_count = 0;
    let _ = expression.apply(|_| {
        node_count += 1;
        Ok(TreeNodeRecursion::Continue)
    });
    node_count
}
