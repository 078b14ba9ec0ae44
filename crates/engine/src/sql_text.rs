//! Rewrites the text of SQL expressions, token by token.

use cupel_common::config::Dialect;
use cupel_common::schema::{Field, find_field_index};
use cupel_common::text::{normalize_name, suggest_name};
use cupel_common::{Error, Result};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer, Word};

use crate::sql::tokenize;

/// Returns the tokens of `sql` other than white space and comments.
fn list_tokens(sql: &str, dialect: Dialect) -> Result<Vec<Token>> {
    let mut tokens = match dialect {
        Dialect::DataFusion => {
            Tokenizer::new(&GenericDialect {}, sql).with_unescape(false).tokenize().map_err(Error::invalid)?
        }
        Dialect::Spark => tokenize(sql, dialect)?.into_iter().map(|token| escape_spark_token(token.token)).collect(),
    };
    tokens.retain(|token| !matches!(token, Token::Whitespace(_)));
    Ok(tokens)
}

/// Returns a token that prints as the SQL of the decoded `token`.
fn escape_spark_token(token: Token) -> Token {
    match token {
        Token::SingleQuotedString(text) => Token::SingleQuotedString(text.replace('\\', r"\\").replace('\'', "''")),
        Token::Word(word) => Token::Word(Word { value: word.value.replace('`', "``"), ..word }),
        other => other,
    }
}

/// Quotes `name` in DataFusion's dialect.
pub fn quote_identifier(name: &str) -> String {
    Dialect::DataFusion.quote_identifier(name)
}

/// Returns a form of `sql` that stays the same when only its spacing, letter case, quoting or column names change.
pub fn normalize_expression(sql: &str, dialect: Dialect, fields: &[Field]) -> Result<String> {
    let normalize_token = |token: Token| match token {
        Token::Word(word) => normalize_name(
            find_field_index(fields, &word.value).map_or(&word.value, |index| fields[index].physical_name()),
        ),
        other => other.to_string(),
    };
    let text = Vec::from_iter(list_tokens(sql, dialect)?.into_iter().map(normalize_token)).join(" ");
    // The same text can have another value in the other dialect.
    Ok(if dialect == Dialect::Spark && !text.is_empty() { format!("/* spark */ {text}") } else { text })
}

/// Returns the name under which a `--fix` sees the source text of the column at `index`.
pub(crate) fn get_raw_value_name(index: usize) -> String {
    format!("_raw_value_{index}")
}

/// Replaces each `raw_value('column')` in `sql` with the column that [`get_raw_value_name`] names, and appends that
/// column's index in `fields` to `raw_value_columns`.
pub(crate) fn bind_raw_values(
    sql: &str,
    dialect: Dialect,
    fields: &[Field],
    raw_value_columns: &mut Vec<usize>,
) -> Result<String> {
    let is_raw_value = |token: &Token| matches!(token, Token::Word(word) if normalize_name(&word.value) == "raw_value");
    let tokens = list_tokens(sql, dialect)?;
    let mut remaining = &tokens[..];
    let mut bound_tokens = Vec::new();
    while let [first, rest @ ..] = remaining {
        remaining = match rest {
            [Token::LParen, Token::SingleQuotedString(name), Token::RParen, rest @ ..] if is_raw_value(first) => {
                let name = name.replace("''", "'");
                let index = find_field_index(fields, &name).ok_or_else(|| {
                    let suggestion = suggest_name(&name, fields.iter().map(|field| field.name.as_str()));
                    Error::invalid(format!("raw_value: there is no column `{name}`; {suggestion}"))
                })?;
                raw_value_columns.push(index);
                bound_tokens.push(get_raw_value_name(index));
                rest
            }
            [Token::LParen, ..] if is_raw_value(first) => {
                return Err(Error::invalid(
                    "raw_value takes a column's name in single quotes, as in raw_value('amount')",
                ));
            }
            _ => {
                bound_tokens.push(first.to_string());
                rest
            }
        };
    }
    Ok(if bound_tokens.len() == tokens.len() { sql.to_owned() } else { bound_tokens.join(" ") })
}
