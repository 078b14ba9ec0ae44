//! Limits the Arrow type of a schema. A named type can refer to itself, or double the size of the type at each level.

use cupel_common::schema::MAX_TYPE_DEPTH;

const MAX_NESTED_TYPES: usize = 10_000;

#[derive(Default)]
pub struct TypeBudget {
    /// The names of the enclosing types.
    path: Vec<String>,
    type_count: usize,
}

impl TypeBudget {
    /// Returns what `convert` returns, or `None` if the type `name` encloses itself or exceeds the budget.
    pub fn enter_type<T>(&mut self, name: String, convert: impl FnOnce(&mut Self) -> T) -> Option<T> {
        if self.path.len() > MAX_TYPE_DEPTH || self.type_count == MAX_NESTED_TYPES || self.path.contains(&name) {
            return None;
        }
        self.type_count += 1;
        self.path.push(name);
        let converted = convert(self);
        self.path.pop();
        Some(converted)
    }
}
