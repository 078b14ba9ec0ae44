//! Helpers for a group of operands that need a common type.

use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Cast, Expr, ExprSchemable};

/// What an expression does with a group of operands.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// It only compares the first with the others, so their common type is not visible.
    Compared,
    /// It returns one of them.
    Returned,
}

/// Returns the arguments among which the function `name` chooses its result.
pub fn get_returned_arguments<'a>(name: &str, arguments: &'a mut [Expr]) -> Vec<&'a mut Expr> {
    match name {
        "coalesce" | "greatest" | "least" | "make_array" | "nullif" | "nvl" => arguments.iter_mut().collect(),
        "nvl2" => arguments.iter_mut().skip(1).collect(),
        _ => Vec::new(),
    }
}

/// Returns `None` if an operand is invalid. DataFusion's type coercion then reports it.
pub fn get_types(operands: &[&mut Expr], schema: &DFSchema) -> Option<Vec<DataType>> {
    operands.iter().map(|operand| operand.get_type(schema).ok()).collect()
}

pub fn cast_operand(operand: &mut Expr, data_type: DataType) {
    *operand = Expr::Cast(Cast::new(Box::new(std::mem::take(operand)), data_type));
}
