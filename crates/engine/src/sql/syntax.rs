//! The steps before planning: the limits on the size of SQL, and the annotation of its syntax tree.

use std::ops::ControlFlow;

use cupel_common::{Error, Result};
use datafusion::sql::sqlparser::ast::{self, DataType, Expr, SetExpr, VisitMut, VisitorMut};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::functions::numbers::CHECK_PRECISION;
use super::literals::{LONG_LITERAL, get_long_number_text};

const MAX_SQL_BYTES: usize = 1 << 20;
const MAX_OPERATORS: usize = 5000;
/// The stack size that a thread needs to plan and run the deepest SQL. It is reserved, not committed.
pub const STACK_BYTES: usize = 32 << 20;

/// Limits the recursion of the planner, which has one level for each operator of a chain such as `a + b + c`. A list
/// of values needs no recursion, so its tokens don't count.
pub fn check_size(sql: &str, tokens: &[TokenWithSpan]) -> Result<()> {
    if sql.len() > MAX_SQL_BYTES {
        return Err(Error::invalid(format!("SQL can be at most 1 MiB long, but this has {} bytes", sql.len())));
    }
    let operator_count = tokens.iter().filter(|token| is_operator_or_keyword(&token.token)).count();
    if operator_count > MAX_OPERATORS {
        return Err(Error::invalid(format!(
            "SQL can have at most {MAX_OPERATORS} operators and keywords, but this has {operator_count}; use IN for a list"
        )));
    }
    Ok(())
}

fn is_operator_or_keyword(token: &Token) -> bool {
    match token {
        Token::Word(word) => word.keyword != Keyword::NoKeyword,
        Token::Whitespace(_) | Token::Comma | Token::LParen | Token::RParen => false,
        Token::Number(..) | Token::SingleQuotedString(_) => false,
        _ => true,
    }
}

/// Records in `syntax`, as function calls, what the analyzer needs and DataFusion's planner would discard: the digits
/// of long literals, and which casts in `VALUES` the user wrote.
pub fn annotate_syntax(syntax: &mut impl VisitMut) {
    let _ = syntax.visit(&mut Annotator);
}

struct Annotator;

impl VisitorMut for Annotator {
    type Break = ();

    fn post_visit_expr(&mut self, node: &mut Expr) -> ControlFlow<()> {
        if let Some(text) = get_long_number_text(node) {
            *node = create_call(LONG_LITERAL.name(), Expr::value(ast::Value::SingleQuotedString(text)));
        }
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut ast::Query) -> ControlFlow<()> {
        mark_decimal_casts(&mut query.body);
        ControlFlow::Continue(())
    }
}

/// Wraps each cell of `VALUES` that is a cast to a decimal in `check_precision`, which returns its argument. Any cast
/// to a decimal at the root of a planned cell is then the planner's.
fn mark_decimal_casts(body: &mut SetExpr) {
    match body {
        SetExpr::SetOperation { left, right, .. } => {
            mark_decimal_casts(left);
            mark_decimal_casts(right);
        }
        SetExpr::Values(values) => {
            for cell in values.rows.iter_mut().flat_map(|row| row.iter_mut()) {
                if is_decimal_cast(cell) {
                    *cell = create_call(CHECK_PRECISION.name(), cell.clone());
                }
            }
        }
        _ => {}
    }
}

fn is_decimal_cast(node: &Expr) -> bool {
    match node {
        Expr::Nested(operand) | Expr::UnaryOp { op: ast::UnaryOperator::Plus, expr: operand } => {
            is_decimal_cast(operand)
        }
        Expr::Cast { data_type, .. } => matches!(data_type, DataType::Decimal(_) | DataType::Numeric(_)),
        _ => false,
    }
}

fn create_call(function_name: &str, argument: Expr) -> Expr {
    Expr::Function(create_function(function_name, [argument]))
}

pub fn create_function(function_name: &str, arguments: impl IntoIterator<Item = Expr>) -> ast::Function {
    let args = arguments.into_iter().map(|argument| ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(argument)));
    ast::Function {
        name: vec![ast::Ident::new(function_name)].into(),
        args: ast::FunctionArguments::List(ast::FunctionArgumentList {
            duplicate_treatment: None,
            args: args.collect(),
            clauses: Vec::new(),
        }),
        uses_odbc_syntax: false,
        parameters: ast::FunctionArguments::None,
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    }
}
