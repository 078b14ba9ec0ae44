//! Resolves the column names of an expression.

use std::ops::ControlFlow;

use cupel_common::Error;
use cupel_common::schema::{Field, find_field_index};
use datafusion::sql::sqlparser::ast::{self, AccessExpr, FunctionArguments, Ident, VisitorMut};

use super::errors::create_unknown_column_error;

pub struct ColumnBinder<'a> {
    pub columns: &'a [Field],
    /// The index in `columns` of each reference.
    pub input_columns: Vec<usize>,
    /// Those of the enclosing lambdas. They hide columns of the same name.
    pub lambda_parameters: Vec<Ident>,
}

impl VisitorMut for ColumnBinder<'_> {
    type Break = Error;

    fn pre_visit_expr(&mut self, node: &mut ast::Expr) -> ControlFlow<Error> {
        match node {
            ast::Expr::Lambda(lambda) => {
                self.lambda_parameters.extend(lambda.params.iter().map(|parameter| parameter.name.clone()));
            }
            ast::Expr::CompoundFieldAccess { access_chain, .. } => quote_member_names(access_chain),
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, node: &mut ast::Expr) -> ControlFlow<Error> {
        if let ast::Expr::Lambda(lambda) = node {
            self.lambda_parameters.truncate(self.lambda_parameters.len() - lambda.params.len());
        }
        self.bind_column(node)
    }
}

/// The name after a dot is that of a field, and not of a column.
fn quote_member_names(chain: &mut [AccessExpr]) {
    for access in chain {
        if let AccessExpr::Dot(ast::Expr::Identifier(name)) = access {
            *access = AccessExpr::Dot(ast::Expr::value(ast::Value::SingleQuotedString(name.value.clone())));
        }
    }
}

impl ColumnBinder<'_> {
    /// If `node` refers to a column, gives it the column's exact name, since names match in any letter case, and
    /// appends the column's index to `input_columns`.
    fn bind_column(&mut self, node: &mut ast::Expr) -> ControlFlow<Error> {
        let columns = self.columns;
        // A bare `user` parses as a function of the SQL standard.
        if let ast::Expr::Function(function) = node
            && function.args == FunctionArguments::None
            && find_field_index(columns, &function.name.to_string()).is_some()
        {
            *node = ast::Expr::Identifier(Ident::new(function.name.to_string()));
        }
        let (name, members) = match node {
            ast::Expr::Identifier(name) => (name, &mut [][..]),
            ast::Expr::CompoundIdentifier(path) => path.split_first_mut().expect("a compound name has parts"),
            _ => return ControlFlow::Continue(()),
        };
        if self.lambda_parameters.iter().any(|parameter| parameter.value.eq_ignore_ascii_case(&name.value)) {
            return ControlFlow::Continue(());
        }
        let Some(column_index) = find_field_index(columns, &name.value) else {
            return ControlFlow::Break(create_unknown_column_error(&name.value, columns));
        };
        self.input_columns.push(column_index);
        let mut field = &columns[column_index];
        *name = Ident::with_quote('"', &field.name);
        for member in members {
            let Some(member_index) = find_field_index(field.ty.children(), &member.value) else { break };
            field = &field.ty.children()[member_index];
            *member = Ident::with_quote('"', &field.name);
        }
        ControlFlow::Continue(())
    }
}
