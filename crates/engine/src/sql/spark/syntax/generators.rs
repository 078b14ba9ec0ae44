//! Rewrites `explode` and its variants, in a select list or a `LATERAL VIEW`, to DataFusion's `unnest`.

use std::ops::ControlFlow;

use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::ast::{
    Expr, Ident, LateralView, OrderByExpr, Query, Select, SelectItem, SetExpr, TableAlias, TableFactor, VisitMut,
    visit_expressions_mut,
};
use datafusion::sql::sqlparser::parser::Parser;

use super::calls::{get_function_name, list_arguments};
use super::dialect::SparkDialect;
use crate::sql::spark::errors::create_unsupported_error;
use crate::sql::syntax::create_function;

struct Generator {
    collection: Expr,
    has_position: bool,
    is_outer: bool,
}

impl Generator {
    fn parse(node: &mut Expr) -> Option<Self> {
        let Expr::Function(function) = node else { return None };
        let name = get_function_name(function);
        let base_name = name.strip_suffix("_outer").unwrap_or(&name);
        let [collection] = &list_arguments(function)[..] else { return None };
        matches!(base_name, "explode" | "posexplode").then(|| Self {
            collection: (*collection).clone(),
            has_position: base_name == "posexplode",
            is_outer: base_name != name,
        })
    }

    /// Returns one `unnest` for each column. DataFusion zips those of one select list. The number of `aliases` tells a
    /// map from an array.
    fn create_items(&self, aliases: &[Ident]) -> Result<Vec<SelectItem>> {
        let mut columns = Vec::from_iter(self.has_position.then_some(("exploded positions", "pos")));
        if aliases.len() == columns.len() + 2 {
            columns.extend([("map_keys", "key"), ("map_values", "value")]);
        } else {
            columns.push(("exploded elements", "col"));
        }
        if !aliases.is_empty() && aliases.len() != columns.len() {
            return plan_err!("this generator has {} columns, but {} aliases", columns.len(), aliases.len());
        }
        let unnest = if self.is_outer { "unnest outer rows" } else { "unnest rows" };
        let items = columns.into_iter().enumerate().map(|(index, (function_name, default_name))| {
            let values = Expr::Function(create_function(function_name, [self.collection.clone()]));
            let alias = aliases.get(index).cloned().unwrap_or_else(|| Ident::new(default_name));
            SelectItem::ExprWithAlias { expr: Expr::Function(create_function(unnest, [values])), alias }
        });
        Ok(items.collect())
    }
}

pub fn expand_select_generators(select: &mut Select) -> Result<()> {
    let mut generator_count = 0;
    for mut item in std::mem::take(&mut select.projection) {
        let (generator, aliases) = match &mut item {
            SelectItem::UnnamedExpr(expr) => (Generator::parse(expr), &[][..]),
            SelectItem::ExprWithAlias { expr, alias } => (Generator::parse(expr), std::slice::from_ref(&*alias)),
            SelectItem::ExprWithAliases { expr, aliases } => (Generator::parse(expr), &aliases[..]),
            _ => (None, &[][..]),
        };
        generator_count += usize::from(generator.is_some());
        match generator {
            Some(generator) => select.projection.extend(generator.create_items(aliases)?),
            None => select.projection.push(item),
        }
    }
    if generator_count > 1 {
        return Err(create_unsupported_error("a second generator in a select list", "use LATERAL VIEW"));
    }
    Ok(())
}

pub fn find_relation_name(relation: &TableFactor) -> Option<Ident> {
    match relation {
        TableFactor::Table { alias: Some(alias), .. } | TableFactor::Derived { alias: Some(alias), .. } => {
            Some(alias.name.clone())
        }
        TableFactor::Table { name, .. } => name.0.last()?.as_ident().cloned(),
        _ => None,
    }
}

/// Replaces `t LATERAL VIEW explode(a) v AS c` with `(SELECT *, unnest(a) AS c FROM t) t`, and each `v.c` with `t.c`.
pub fn expand_lateral_views(select: &mut Select, sort_keys: &mut Vec<OrderByExpr>) -> Result<()> {
    while !select.lateral_views.is_empty() {
        let view = select.lateral_views.remove(0);
        let ([from], 0) = (&select.from[..], select.from.first().map_or(0, |from| from.joins.len())) else {
            return Err(create_unsupported_error("LATERAL VIEW after a join", "put the join in a subquery"));
        };
        let view_name = view.lateral_view_name.to_string().replace('`', "");
        let name = find_relation_name(&from.relation).unwrap_or_else(|| Ident::new(&view_name));
        let subquery = create_view_query(select, view)?;
        let alias = Some(TableAlias { explicit: true, name: name.clone(), columns: Vec::new(), at: None });
        rename_qualifier(select, &view_name, &name);
        rename_qualifier(sort_keys, &view_name, &name);
        select.from[0].relation = TableFactor::Derived { lateral: false, subquery, alias, sample: None };
    }
    Ok(())
}

fn create_view_query(select: &Select, mut view: LateralView) -> Result<Box<Query>> {
    let Some(mut generator) = Generator::parse(&mut view.lateral_view) else {
        let advice = "use explode or posexplode, and from_json for JSON";
        return Err(create_unsupported_error(format!("LATERAL VIEW {}", view.lateral_view), advice));
    };
    generator.is_outer |= view.outer;
    let mut query = Parser::new(&SparkDialect).try_with_sql("SELECT *")?.parse_query()?;
    if let SetExpr::Select(view_select) = &mut *query.body {
        view_select.projection.extend(generator.create_items(&view.lateral_col_alias)?);
        view_select.from.clone_from(&select.from);
    }
    Ok(query)
}

fn rename_qualifier(syntax: &mut impl VisitMut, old_name: &str, new_name: &Ident) {
    let _ = visit_expressions_mut(syntax, |node| {
        let qualifier = match node {
            Expr::CompoundIdentifier(path) => path.first_mut(),
            Expr::CompoundFieldAccess { root, .. } => {
                if let Expr::Identifier(name) = &mut **root {
                    Some(name)
                } else {
                    None
                }
            }
            _ => None,
        };
        if let Some(qualifier) = qualifier.filter(|qualifier| qualifier.value == old_name) {
            qualifier.clone_from(new_name);
        }
        ControlFlow::<()>::Continue(())
    });
}
