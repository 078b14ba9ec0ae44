//! Splits each subquery of a rule into expressions over the lookup table and expressions over the record.

use std::mem;
use std::ops::ControlFlow;

use cupel_common::config::Dialect;
use cupel_common::schema::{Field, find_field_index};
use cupel_common::text::{normalize_name, suggest_name};
use cupel_common::{Error, Result};
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, Ident, Query, Select, SelectItem, TableFactor, UnaryOperator, visit_expressions,
    visit_expressions_mut,
};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::probe::LookupTable;
use crate::sql::{create_parser, tokenize_verbatim};

/// In a subquery, this qualifies a column of the record.
const RECORD_QUALIFIER: &str = "silver";
const SUPPORTED_FORMS: &str = "a subquery must have the form `value IN (SELECT value FROM lookup WHERE ...)` or \
                               `EXISTS (SELECT 1 FROM lookup WHERE lookup.a = silver.a AND ...)`";

/// Each string is an SQL expression.
pub struct Subquery {
    /// The name of the boolean column that replaces it.
    pub result_name: String,
    pub table_index: usize,
    /// Each expression over the table, with the expression over the record that it must equal.
    pub keys: Vec<(String, String)>,
    /// The conditions on the table's rows.
    pub filters: Vec<String>,
    /// Whether it is `IN`, whose result can be null, rather than `EXISTS`.
    pub is_membership: bool,
}

/// Returns `sql` with a column in place of each subquery, and those subqueries. `fields` are those of the record.
pub fn extract_subqueries(
    sql: &str,
    dialect: Dialect,
    tables: &[LookupTable],
    fields: &[Field],
) -> Result<(String, Vec<Subquery>)> {
    let is_select =
        |token: &TokenWithSpan| matches!(&token.token, Token::Word(word) if word.keyword == Keyword::SELECT);
    // The expression compiler reports text that can't be tokenized.
    let Some(tokens) = tokenize_verbatim(sql, dialect).ok().filter(|tokens| tokens.iter().any(is_select)) else {
        return Ok((sql.to_owned(), Vec::new()));
    };
    let mut parser = create_parser(tokens, dialect);
    let mut syntax = parser.parse_expr().map_err(Error::invalid)?;
    parser.expect_token(&Token::EOF).map_err(Error::invalid)?;

    let mut subqueries = Vec::new();
    let outcome =
        visit_expressions_mut(&mut syntax, |node| match replace_subquery(node, tables, fields, &mut subqueries) {
            Ok(()) => ControlFlow::Continue(()),
            Err(error) => ControlFlow::Break(error),
        });
    outcome.break_value().map_or_else(|| Ok((syntax.to_string(), subqueries)), Err)
}

fn replace_subquery(
    node: &mut Expr,
    tables: &[LookupTable],
    fields: &[Field],
    subqueries: &mut Vec<Subquery>,
) -> Result<()> {
    let (query, value, is_negated) = match &*node {
        Expr::InSubquery { expr, subquery, negated } if !matches!(**expr, Expr::Tuple(_)) => {
            (subquery, Some(&**expr), *negated)
        }
        Expr::Exists { subquery, negated } => (subquery, None, *negated),
        Expr::Subquery(_) | Expr::InSubquery { .. } => return Err(Error::invalid(SUPPORTED_FORMS)),
        _ => return Ok(()),
    };
    let select = get_plain_select(query).ok_or_else(|| Error::invalid(SUPPORTED_FORMS))?;
    let scope = Scope::new(select, tables, fields)?;
    let mut subquery = Subquery {
        result_name: format!("_lookup_{}", subqueries.len()),
        table_index: scope.table_index,
        keys: Vec::new(),
        filters: Vec::new(),
        is_membership: value.is_some(),
    };
    if let Some(condition) = &select.selection {
        scope.add_conditions(condition, &mut subquery)?;
    }
    match (value, &select.projection[..]) {
        (Some(value), [SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. }])
            if subquery.keys.is_empty()
                && let (key, Side::Table) = scope.resolve(expr)? =>
        {
            subquery.keys.push((key, value.to_string()));
        }
        (None, items) if !subquery.keys.is_empty() && items.iter().all(is_plain_item) => {}
        _ => return Err(Error::invalid(SUPPORTED_FORMS)),
    }
    let column = Expr::Identifier(Ident::new(&subquery.result_name));
    *node = match is_negated {
        true => Expr::Nested(Box::new(Expr::UnaryOp { op: UnaryOperator::Not, expr: Box::new(column) })),
        false => column,
    };
    subqueries.push(subquery);
    Ok(())
}

/// An aggregate would give `EXISTS` a row whatever the condition is.
fn is_plain_item(item: &SelectItem) -> bool {
    let find_call = |node: &Expr| {
        if matches!(node, Expr::Function(_)) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    visit_expressions(item, find_call).is_continue()
}

/// Returns the `SELECT` of `query`, if it has no clauses but a projection, one table and `WHERE`.
fn get_plain_select(query: &Query) -> Option<&Select> {
    let select = query.body.as_select()?;
    let [from] = &select.from[..] else { return None };
    let TableFactor::Table { name, alias, .. } = &from.relation else { return None };
    let items = Vec::from_iter(select.projection.iter().map(SelectItem::to_string)).join(", ");
    let alias = alias.as_ref().map(|alias| format!(" {}{}", if alias.explicit { "AS " } else { "" }, alias.name));
    let condition = select.selection.as_ref().map(|condition| format!(" WHERE {condition}"));
    let clauses = format!("{items} FROM {name}{}{}", alias.unwrap_or_default(), condition.unwrap_or_default());
    // Comparing the text rules out every other clause that the parser knows.
    [format!("SELECT {clauses}"), format!("SELECT DISTINCT {clauses}")].contains(&query.to_string()).then_some(select)
}

/// The columns that an expression reads.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    /// Only those of the lookup table, or none.
    Table,
    Record,
    Both,
}

/// The names that one subquery can refer to.
struct Scope<'a> {
    table_index: usize,
    /// The normalized alias or name of the table.
    qualifier: String,
    table_fields: &'a [Field],
    record_fields: &'a [Field],
}

impl<'a> Scope<'a> {
    fn new(select: &Select, tables: &'a [LookupTable], record_fields: &'a [Field]) -> Result<Self> {
        let TableFactor::Table { name, alias, .. } = &select.from[0].relation else {
            return Err(Error::invalid(SUPPORTED_FORMS));
        };
        let name = normalize_name(name.to_string().trim_matches(['"', '`']));
        let table_index = tables.iter().position(|table| normalize_name(&table.name) == name).ok_or_else(|| {
            let suggestion = suggest_name(&name, tables.iter().map(|table| table.name.as_str()));
            Error::invalid(format!("`{name}` is not one of `lookups`; {suggestion}"))
        })?;
        let qualifier = alias.as_ref().map_or(name, |alias| normalize_name(&alias.name.value));
        Ok(Self { table_index, qualifier, table_fields: &tables[table_index].descriptor.fields, record_fields })
    }

    /// Adds each conjunct of `condition` to the keys or the filters of `subquery`.
    fn add_conditions(&self, condition: &Expr, subquery: &mut Subquery) -> Result<()> {
        match condition {
            Expr::Nested(inner) => return self.add_conditions(inner, subquery),
            Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
                self.add_conditions(left, subquery)?;
                return self.add_conditions(right, subquery);
            }
            _ => {}
        }
        if let (filter, Side::Table) = self.resolve(condition)? {
            subquery.filters.push(filter);
            return Ok(());
        }
        if let Expr::BinaryOp { left, op: BinaryOperator::Eq, right } = condition
            && let ((table_key, Side::Table), (record_key, Side::Record))
            | ((record_key, Side::Record), (table_key, Side::Table)) = (self.resolve(left)?, self.resolve(right)?)
        {
            subquery.keys.push((table_key, record_key));
            return Ok(());
        }
        Err(Error::invalid(format!("`{condition}` can compare the lookup table with the record only by `=`")))
    }

    /// Returns the text of `expression` without qualifiers, and whose columns it reads. As in SQL, an unqualified name
    /// is the lookup table's if that has it.
    fn resolve(&self, expression: &Expr) -> Result<(String, Side)> {
        let mut expression = expression.clone();
        let mut sides = Vec::new();
        let outcome = visit_expressions_mut(&mut expression, |node| {
            let mut path = match node {
                Expr::Identifier(name) => vec![name.clone()],
                Expr::CompoundIdentifier(path) => mem::take(path),
                _ => return ControlFlow::Continue(()),
            };
            let first_name = normalize_name(&path[0].value);
            let is_qualified = path.len() > 1 && [self.qualifier.as_str(), RECORD_QUALIFIER].contains(&&*first_name);
            if is_qualified {
                path.remove(0);
            }
            let has_column = |fields: &[Field]| find_field_index(fields, &path[0].value).is_some();
            sides.push(match is_qualified {
                true if first_name == self.qualifier => Side::Table,
                true => Side::Record,
                false if has_column(self.table_fields) => Side::Table,
                false if has_column(self.record_fields) => Side::Record,
                false => return ControlFlow::Break(first_name),
            });
            *node = if path.len() == 1 { Expr::Identifier(path.remove(0)) } else { Expr::CompoundIdentifier(path) };
            ControlFlow::Continue(())
        });
        if let ControlFlow::Break(name) = outcome {
            let suggestion = suggest_name(&name, self.table_fields.iter().map(|field| field.name.as_str()));
            return Err(Error::invalid(format!("neither the lookup table nor the record has `{name}`; {suggestion}")));
        }
        let side = sides.into_iter().reduce(|left, right| if left == right { left } else { Side::Both });
        Ok((expression.to_string(), side.unwrap_or(Side::Table)))
    }
}
