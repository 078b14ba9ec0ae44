//! The declared field paths, and the cached mapping from each exact field name to its columns.

use cupel_common::text::normalize_name;
use hashbrown::HashMap;

use super::key_prefix_cache::KeyPrefixCache;

/// Above this count all mappings are evicted, so that ids used as field names cannot exhaust memory.
const MAX_MAPPINGS: usize = 50_000;
/// All mappings are also evicted when their paths total more than this.
const MAX_PATH_BYTES: usize = 8 << 20;
/// Each array index in a path doubles the path's level count, so the total needs a bound.
const MAX_LEVELS: usize = 100_000;
/// The level of a record's top-level fields.
pub const ROOT_LEVEL: usize = 0;

/// A column that a field is assigned to.
#[derive(Clone, Copy)]
pub struct TargetColumn {
    pub column_index: usize,
    /// The lowest rank takes precedence: the exact name, a name that normalizes to it, and then each alias likewise.
    pub rank: u32,
}

/// The pipeline's settings for one normalized name at one nesting level.
#[derive(Default)]
struct Declaration {
    /// Each column, with the exact name that it declares.
    targets: Vec<(String, TargetColumn)>,
    object_level: Option<usize>,
    array_level: Option<usize>,
    is_ignored: bool,
}

/// How a field with one exact name is decoded.
pub struct FieldMapping {
    pub targets: Box<[TargetColumn]>,
    /// The level of this field's members, if a `from` path leads through it.
    pub object_level: Option<usize>,
    /// The level of this field's array elements, which have names such as `[0]`.
    pub array_level: Option<usize>,
    pub is_ignored: bool,
    /// The dotted path under which the field is rescued.
    pub path: Box<str>,
    /// The bytes that preceded this field's value when it was last parsed.
    pub key_prefix: KeyPrefixCache,
    /// The mapping of the field that last followed this one.
    pub next_mapping_id: Option<usize>,
}

/// The fields of one object or array in a record.
#[derive(Default)]
pub struct Level {
    path_prefix: String,
    /// The keys are normalized names.
    declarations: HashMap<String, Declaration>,
    /// The keys are exact names.
    mapping_ids: HashMap<Box<str>, usize>,
    /// The mapping of the first field of the last object.
    pub first_mapping_id: Option<usize>,
}

impl Level {
    fn get_or_create_declaration(&mut self, name: &str) -> &mut Declaration {
        self.declarations.entry(normalize_name(name)).or_default()
    }
}

/// A mapping's id is its index in `mappings`, and a level is an index in `levels`.
pub struct MappingTable {
    pub levels: Vec<Level>,
    pub mappings: Vec<FieldMapping>,
    /// The total length of the paths of `mappings`.
    path_bytes: usize,
}

impl MappingTable {
    pub fn new(path_prefix: &str) -> Self {
        Self {
            levels: vec![Level { path_prefix: path_prefix.to_owned(), ..Level::default() }],
            mappings: Vec::new(),
            path_bytes: 0,
        }
    }

    pub fn declare_path(&mut self, path: &str, target: TargetColumn) {
        self.update_path(ROOT_LEVEL, path, &|declaration, name| declaration.targets.push((name.to_owned(), target)));
    }

    pub fn declare_name(&mut self, name: &str, target: TargetColumn) {
        self.levels[ROOT_LEVEL].get_or_create_declaration(name).targets.push((name.to_owned(), target));
    }

    pub fn ignore_path(&mut self, path: &str) {
        self.update_path(ROOT_LEVEL, path, &|declaration, _| declaration.is_ignored = true);
    }

    /// Calls `update` for each field that `path` may denote. `a.b` is both the member `b` of `a` and a field with a dot
    /// in its name, as in a flattened export. Likewise, `a[0]` is both an element of `a` and a field name.
    fn update_path(&mut self, level: usize, path: &str, update: &dyn Fn(&mut Declaration, &str)) {
        update(self.levels[level].get_or_create_declaration(path), path);
        let first_segment = match path.split_once('.') {
            Some((name, member_path)) => {
                let object_level = self.get_or_create_level(level, name, ".", |parent| &mut parent.object_level);
                self.update_path(object_level, member_path, update);
                name
            }
            None => path,
        };
        if let Some((bracket_index, _)) = first_segment.match_indices('[').find(|(index, _)| *index > 0) {
            let (name, element_path) = path.split_at(bracket_index);
            let is_index = element_path[1..].split_once(']').is_some_and(|(digits, _)| digits.parse::<u32>().is_ok());
            if is_index && self.levels.len() < MAX_LEVELS {
                let array_level = self.get_or_create_level(level, name, "", |parent| &mut parent.array_level);
                self.update_path(array_level, element_path, update);
            }
        }
    }

    /// Returns the level below the field `name`. `select_level` chooses between its object level and its array level.
    fn get_or_create_level(
        &mut self,
        parent_level: usize,
        name: &str,
        separator: &str,
        select_level: fn(&mut Declaration) -> &mut Option<usize>,
    ) -> usize {
        let next_level = self.levels.len();
        let level = *select_level(self.levels[parent_level].get_or_create_declaration(name)).get_or_insert(next_level);
        if level == next_level {
            let path_prefix = format!("{}{name}{separator}", self.levels[parent_level].path_prefix);
            self.levels.push(Level { path_prefix, ..Level::default() });
        }
        level
    }

    pub fn find_columns(&self, name: &str) -> impl Iterator<Item = usize> {
        let declaration = self.levels[ROOT_LEVEL].declarations.get(&normalize_name(name));
        declaration.into_iter().flat_map(|declaration| &declaration.targets).map(|(_, target)| target.column_index)
    }

    pub fn iter_seen_names(&self) -> impl Iterator<Item = &str> {
        self.levels[ROOT_LEVEL].mapping_ids.keys().map(|name| &**name)
    }

    /// Returns the id of the mapping for the exact `name` at `level`, and creates the mapping on first use.
    pub fn resolve_name(&mut self, level: usize, name: &str) -> usize {
        let level = &mut self.levels[level];
        if let Some(&mapping_id) = level.mapping_ids.get(name) {
            return mapping_id;
        }
        let undeclared = Declaration::default();
        let declaration = level.declarations.get(&normalize_name(name)).unwrap_or(&undeclared);
        let rank_target = |(declared_name, target): &(String, TargetColumn)| TargetColumn {
            rank: target.rank + u32::from(declared_name != name),
            ..*target
        };
        let mapping_id = self.mappings.len();
        self.path_bytes += level.path_prefix.len() + name.len();
        self.mappings.push(FieldMapping {
            targets: declaration.targets.iter().map(rank_target).collect(),
            object_level: declaration.object_level,
            array_level: declaration.array_level,
            is_ignored: declaration.is_ignored,
            path: format!("{}{name}", level.path_prefix).into(),
            key_prefix: KeyPrefixCache::default(),
            next_mapping_id: None,
        });
        level.mapping_ids.insert(name.into(), mapping_id);
        mapping_id
    }

    #[inline]
    pub fn evict_if_full(&mut self) {
        if self.mappings.len() > MAX_MAPPINGS || self.path_bytes > MAX_PATH_BYTES {
            self.path_bytes = 0;
            self.mappings.clear();
            for level in &mut self.levels {
                level.mapping_ids.clear();
                level.first_mapping_id = None;
            }
        }
    }
}
