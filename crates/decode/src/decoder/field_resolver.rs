//! Assigns the fields of a record to columns.
//!
//! Each distinct field name is resolved once, to a [`FieldMapping`]. Most records repeat the field order of the
//! previous one, so a field name usually costs one comparison of raw bytes.

use std::mem;
use std::ops::ControlFlow;

use jiter::Jiter;

use super::field_mapping::{FieldMapping, MappingTable, ROOT_LEVEL, TargetColumn};
use super::json_tokens::{skip_token, skip_whitespace};
use super::rescued_data::RescuedDataBuilder;
use super::structural_index::StructuralIndex;
use super::value_span::{ValueKind, ValueSpan};

/// The field of the current record that is assigned to a column.
#[derive(Clone, Copy, Default)]
struct Assignment {
    value: ValueSpan,
    rank: u32,
    mapping_id: u32,
}

pub struct FieldResolver {
    table: MappingTable,
    /// One for each column.
    assignments: Vec<Assignment>,
    /// The mapping id and the value of each field of the current record that must be rescued.
    unmatched_fields: Vec<(usize, ValueSpan)>,
    /// Whether the last object had an array or an object among its values.
    pub has_nested_value: bool,
}

impl FieldResolver {
    /// `path_prefix` is the dotted path of the objects to resolve, with a trailing dot. It is empty for whole records.
    pub fn new(path_prefix: &str, column_count: usize) -> Self {
        Self {
            table: MappingTable::new(path_prefix),
            assignments: vec![Assignment::default(); column_count],
            unmatched_fields: Vec::new(),
            has_nested_value: false,
        }
    }

    /// Maps the fields at `paths` to a column. Earlier paths take precedence.
    pub fn declare_paths(&mut self, column_index: usize, paths: impl IntoIterator<Item = impl AsRef<str>>) {
        // Odd ranks are for names that match only after normalization.
        for (rank, path) in (0..).step_by(2).zip(paths) {
            self.table.declare_path(path.as_ref(), TargetColumn { column_index, rank });
        }
    }

    /// Maps the field `name` to a column. A dot in `name` is not a path separator.
    pub fn declare_name(&mut self, column_index: usize, name: &str) {
        self.table.declare_name(name, TargetColumn { column_index, rank: 0 });
    }

    /// Excludes the field at `path` from the rescued data.
    pub fn ignore_path(&mut self, path: &str) {
        self.table.ignore_path(path);
    }

    /// Returns the indexes of the columns that the top-level field `name` maps to.
    pub fn find_columns(&self, name: &str) -> impl Iterator<Item = usize> {
        self.table.find_columns(name)
    }

    pub fn is_declared(&self, name: &str) -> bool {
        self.find_columns(name).next().is_some()
    }

    pub fn iter_seen_names(&self) -> impl Iterator<Item = &str> {
        self.table.iter_seen_names()
    }

    pub fn get_mapping(&self, mapping_id: usize) -> &FieldMapping {
        &self.table.mappings[mapping_id]
    }

    /// Returns a mapping id. It is valid until the next [`Self::resolve_object`] or [`Self::evict_mappings_if_full`].
    pub fn resolve_top_level_name(&mut self, name: &str) -> usize {
        self.table.resolve_name(ROOT_LEVEL, name)
    }

    #[inline]
    pub fn evict_mappings_if_full(&mut self) {
        self.table.evict_if_full();
    }

    #[inline]
    pub fn start_record(&mut self) {
        self.assignments.fill(Assignment::default());
        self.unmatched_fields.clear();
    }

    /// Assigns the fields of `record`. Returns `false` if it is not a well-formed JSON object.
    #[inline]
    pub fn resolve_object(&mut self, record: &str, structural_index: &mut StructuralIndex) -> bool {
        self.evict_mappings_if_full();
        self.start_record();
        self.has_nested_value = false;
        self.resolve_members(ROOT_LEVEL, record, 0, true, structural_index)
            .is_some_and(|end| skip_whitespace(record.as_bytes(), end) == record.len())
    }

    /// Assigns the members of the object at `start`. Returns its end index, or `None` if it is malformed.
    fn resolve_members(
        &mut self,
        level: usize,
        record: &str,
        start: usize,
        should_rescue: bool,
        structural_index: &mut StructuralIndex,
    ) -> Option<usize> {
        let bytes = record.as_bytes();
        let mut position = start;
        let mut previous_id = None;
        let mut predicted_id = self.table.levels[level].first_mapping_id;
        loop {
            let opening_byte = if previous_id.is_none() { b'{' } else { b',' };
            let is_next =
                |&id: &usize| self.table.mappings[id].key_prefix.is_prefix_of(&bytes[position..], opening_byte);
            let mapping_id = match predicted_id.filter(is_next) {
                Some(mapping_id) => mapping_id,
                None if previous_id.is_some() && bytes.get(position) == Some(&b'}') => return Some(position + 1),
                None => match self.parse_key(level, previous_id, bytes, position, opening_byte)? {
                    ControlFlow::Continue(mapping_id) => mapping_id,
                    ControlFlow::Break(end) => return Some(end),
                },
            };
            let mapping = &self.table.mappings[mapping_id];
            let value_start = position + mapping.key_prefix.len();
            previous_id = Some(mapping_id);
            predicted_id = mapping.next_mapping_id;
            position = self.resolve_value(mapping_id, record, value_start, should_rescue, structural_index)?;
        }
    }

    /// Assigns the value at `start`. Returns its end index, or `None` if it is malformed.
    #[inline(always)]
    fn resolve_value(
        &mut self,
        mapping_id: usize,
        record: &str,
        start: usize,
        should_rescue: bool,
        structural_index: &mut StructuralIndex,
    ) -> Option<usize> {
        let mapping = &self.table.mappings[mapping_id];
        let is_path_prefix = mapping.object_level.is_some() || mapping.array_level.is_some();
        if is_path_prefix
            && let Some(end) = self.resolve_nested_value(mapping_id, record, start, should_rescue, structural_index)
        {
            return end;
        }
        let (value, end) = ValueSpan::parse_at(record.as_bytes(), start, structural_index)?;
        self.has_nested_value |= value.kind == ValueKind::Nested;
        let is_null_parent = is_path_prefix && value.kind == ValueKind::Null;
        self.assign_field(mapping_id, value, record, should_rescue && !is_null_parent);
        Some(end)
    }

    /// Returns `None` unless a `from` path leads into the value at `start`. Otherwise the inner option is like the
    /// result of [`Self::resolve_value`].
    #[inline(never)]
    fn resolve_nested_value(
        &mut self,
        mapping_id: usize,
        record: &str,
        start: usize,
        should_rescue: bool,
        structural_index: &mut StructuralIndex,
    ) -> Option<Option<usize>> {
        let mapping = &self.table.mappings[mapping_id];
        let start = skip_whitespace(record.as_bytes(), start);
        let should_rescue = should_rescue && mapping.targets.is_empty() && !mapping.is_ignored;
        let end = match record.as_bytes().get(start)? {
            b'{' => self.resolve_members(mapping.object_level?, record, start, should_rescue, structural_index),
            b'[' => self.resolve_elements(mapping.array_level?, record, start, should_rescue, structural_index),
            _ => return None,
        };
        if let Some(end) = end {
            self.has_nested_value = true;
            self.assign_field(mapping_id, ValueSpan::new(ValueKind::Nested, start..end), record, false);
        }
        Some(end)
    }

    /// Assigns the elements of the array at `start`. Returns its end index, or `None` if it is malformed.
    fn resolve_elements(
        &mut self,
        level: usize,
        record: &str,
        start: usize,
        should_rescue: bool,
        structural_index: &mut StructuralIndex,
    ) -> Option<usize> {
        let bytes = record.as_bytes();
        let mut position = skip_whitespace(bytes, start + 1);
        if bytes.get(position) == Some(&b']') {
            return Some(position + 1);
        }
        for element_index in 0.. {
            let mapping_id = self.table.resolve_name(level, &format!("[{element_index}]"));
            let value_end = self.resolve_value(mapping_id, record, position, should_rescue, structural_index)?;
            position = skip_whitespace(bytes, value_end);
            match bytes.get(position)? {
                b',' => position = skip_whitespace(bytes, position + 1),
                b']' => break,
                _ => return None,
            }
        }
        Some(position + 1)
    }

    /// Parses the bytes at `start` after a failed prediction. For a key, updates the prediction and continues with its
    /// mapping id. For the end of the object, breaks with the end index.
    #[inline(never)]
    fn parse_key(
        &mut self,
        level: usize,
        previous_id: Option<usize>,
        bytes: &[u8],
        start: usize,
        opening_byte: u8,
    ) -> Option<ControlFlow<usize, usize>> {
        let key_start = skip_token(bytes, start, opening_byte);
        // `}` may follow `{`, but not a comma.
        let closing_position = if previous_id.is_some() { start } else { key_start? };
        if let Some(end) = skip_token(bytes, closing_position, b'}') {
            return Some(ControlFlow::Break(end));
        }
        let key_start = key_start?;
        let mut parser = Jiter::new(&bytes[key_start..]);
        let mapping_id = self.table.resolve_name(level, parser.next_str().ok()?);
        let colon_end = skip_token(bytes, key_start + parser.current_index(), b':')?;
        let value_start = skip_whitespace(bytes, colon_end);
        self.table.mappings[mapping_id].key_prefix.set(&bytes[start..value_start], opening_byte);
        match previous_id {
            Some(previous_id) => self.table.mappings[previous_id].next_mapping_id = Some(mapping_id),
            None => self.table.levels[level].first_mapping_id = Some(mapping_id),
        }
        Some(ControlFlow::Continue(mapping_id))
    }

    /// Assigns `value` to its mapping's columns. If there are none and `should_rescue` is set, it becomes unmatched.
    #[inline(always)]
    pub fn assign_field(&mut self, mapping_id: usize, value: ValueSpan, record: &str, should_rescue: bool) {
        let mappings = &self.table.mappings;
        let mapping = &mappings[mapping_id];
        if mapping.targets.is_empty() && should_rescue && !mapping.is_ignored {
            self.unmatched_fields.push((mapping_id, value));
        }
        for target in &mapping.targets {
            let current = &mut self.assignments[target.column_index];
            if current.value.kind == ValueKind::Absent {
                current.value = value;
                current.rank = target.rank;
                current.mapping_id = mapping_id as u32;
                continue;
            }
            let candidate = Assignment { value, rank: target.rank, mapping_id: mapping_id as u32 };
            if let Some(rejected) = resolve_duplicate_field(current, candidate, record) {
                let rejected_id = rejected.mapping_id as usize;
                if mappings[rejected_id].targets.len() == 1 && !mappings[rejected_id].is_ignored {
                    self.unmatched_fields.push((rejected_id, rejected.value));
                }
            }
        }
    }

    /// Returns the current record's value for each column.
    #[inline]
    pub fn iter_values(&self) -> impl Iterator<Item = ValueSpan> {
        self.assignments.iter().map(|assignment| assignment.value)
    }

    #[inline]
    pub fn rescue_unmatched_fields(&self, record: &str, rescued_data: &mut RescuedDataBuilder) {
        for &(mapping_id, value) in &self.unmatched_fields {
            rescued_data.push_new_field(&self.table.mappings[mapping_id].path, value, record);
        }
    }
}

/// Keeps in `current` the field that takes precedence. Returns the other field if its value would be lost.
#[cold]
fn resolve_duplicate_field(current: &mut Assignment, candidate: Assignment, record: &str) -> Option<Assignment> {
    let should_replace = candidate.value.kind != ValueKind::Null
        && (current.value.kind == ValueKind::Null || candidate.rank <= current.rank);
    let rejected = if should_replace { mem::replace(current, candidate) } else { candidate };
    let is_lost = rejected.value.kind != ValueKind::Null
        && rejected.value.get_raw_text(record) != current.value.get_raw_text(record);
    is_lost.then_some(rejected)
}
