//! Limits the size of a query once its CTEs are inlined. Each CTE that reads the previous one twice doubles that size.

use std::collections::{HashMap, VecDeque};
use std::ops::ControlFlow;

use cupel_common::{Error, Result};
use datafusion::sql::sqlparser::ast::{ObjectName, Query, Select, Statement, Visit, Visitor};

const MAX_EXPANDED_SIZE: usize = 1000;

pub fn check_cte_expansion(statements: &[Statement]) -> Result<()> {
    if statements.iter().any(|statement| statement.visit(&mut ExpansionVisitor::default()).is_break()) {
        return Err(Error::invalid(format!(
            "the query has more than {MAX_EXPANDED_SIZE} SELECTs and tables once each use of a CTE is replaced by its \
             definition; store a CTE with --into, and read it with --table"
        )));
    }
    Ok(())
}

/// A query that encloses the visited node.
struct Scope {
    /// The count of SELECTs and tables so far, with CTEs inlined.
    size: usize,
    /// The CTEs that are not visited yet. Their definitions are the first queries that are visited in this one.
    pending_names: VecDeque<String>,
    cte_sizes: HashMap<String, usize>,
}

#[derive(Default)]
struct ExpansionVisitor {
    scopes: Vec<Scope>,
}

impl ExpansionVisitor {
    fn add_size(&mut self, size: usize) -> ControlFlow<()> {
        let Some(scope) = self.scopes.last_mut() else { return ControlFlow::Continue(()) };
        scope.size += size;
        if scope.size > MAX_EXPANDED_SIZE { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

impl Visitor for ExpansionVisitor {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        let ctes = query.with.iter().flat_map(|with| &with.cte_tables);
        let pending_names = ctes.map(|cte| cte.alias.name.value.clone()).collect();
        self.scopes.push(Scope { size: 0, pending_names, cte_sizes: HashMap::new() });
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        let size = self.scopes.pop().map_or(0, |scope| scope.size).max(1);
        if let Some(parent) = self.scopes.last_mut()
            && let Some(name) = parent.pending_names.pop_front()
        {
            parent.cte_sizes.insert(name, size);
            return ControlFlow::Continue(());
        }
        self.add_size(size)
    }

    fn pre_visit_select(&mut self, _: &Select) -> ControlFlow<()> {
        self.add_size(1)
    }

    fn pre_visit_relation(&mut self, relation: &ObjectName) -> ControlFlow<()> {
        let name = Vec::from_iter(relation.0.iter().filter_map(|part| Some(part.as_ident()?.value.as_str()))).join(".");
        let size = self.scopes.iter().rev().find_map(|scope| scope.cte_sizes.get(&name).copied());
        self.add_size(size.unwrap_or(1))
    }
}

#[cfg(test)]
mod tests {
    use datafusion::sql::sqlparser::dialect::GenericDialect;
    use datafusion::sql::sqlparser::parser::Parser;

    use super::*;

    /// Returns whether a chain of `cte_count` CTEs is accepted. `PREVIOUS` in `definition` names the previous one.
    fn accepts_chain(definition: &str, cte_count: usize) -> bool {
        let format_cte =
            |index| format!(", t{} AS ({})", index + 1, definition.replace("PREVIOUS", &format!("t{index}")));
        let ctes = String::from_iter((0..cte_count).map(format_cte));
        let sql = format!("WITH t0 AS (VALUES (1)){ctes} SELECT * FROM t{cte_count}");
        check_cte_expansion(&Parser::parse_sql(&GenericDialect {}, &sql).unwrap()).is_ok()
    }

    #[test]
    fn only_exponential_chains_are_rejected() {
        assert!(accepts_chain("SELECT * FROM PREVIOUS", 190));
        for definition in [
            "SELECT * FROM PREVIOUS UNION ALL SELECT * FROM PREVIOUS",
            "SELECT (SELECT 1 FROM PREVIOUS) FROM PREVIOUS",
            "WITH t AS (SELECT * FROM PREVIOUS) SELECT * FROM t a, t b",
        ] {
            assert!(accepts_chain(definition, 6), "{definition}");
            assert!(!accepts_chain(definition, 70), "{definition}");
        }
    }
}
