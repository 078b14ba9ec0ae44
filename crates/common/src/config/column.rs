//! An entry of the `columns` section.

use serde::{Deserialize, Serialize};

use crate::schema::{Field, Type};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Column {
    pub name: String,
    /// The data type, such as string, bigint, "decimal(10,2)", timestamp or "array<string>".
    #[cfg_attr(test, schemars(with = "String"))]
    #[serde(rename = "type")]
    pub ty: Type,
    /// Other names of the column in the source.
    #[serde(default)]
    pub aliases: Vec<String>,
    /// The column's name in silver until the next `cupel schema apply`. It is also an alias.
    pub renamed_from: Option<String>,
    pub comment: Option<String>,
    #[serde(default)]
    pub required: bool,
    /// The most characters of a string, as in `VARCHAR(n)`. It is stored in silver when the column is created.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_length: Option<u32>,
    /// The format of source values: epoch_s, epoch_ms, epoch_us, epoch_ns, a strftime pattern, or base64.
    pub format: Option<String>,
    /// The path of a nested source field, such as meta.app or items[0].sku, or else _file.path, _file.name or
    /// _file.modified.
    pub from: Option<String>,
    /// A SQL expression that computes the column from other columns.
    pub expr: Option<String>,
    /// Whether its values are masked in summaries, the report and `cupel dlq show`.
    #[serde(default)]
    pub sensitive: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum FileField {
    Path,
    Name,
    Modified,
}

impl Column {
    pub fn new(name: impl Into<String>, ty: Type) -> Self {
        Self {
            name: name.into(),
            ty,
            aliases: Vec::new(),
            renamed_from: None,
            comment: None,
            required: false,
            max_length: None,
            format: None,
            from: None,
            expr: None,
            sensitive: false,
        }
    }

    /// Returns the property of the source file that `from` names, if it names one.
    pub fn get_file_field(&self) -> Option<FileField> {
        match self.from.as_deref()? {
            "_file.path" => Some(FileField::Path),
            "_file.name" => Some(FileField::Name),
            "_file.modified" => Some(FileField::Modified),
            _ => None,
        }
    }

    pub fn to_field(&self) -> Field {
        let mut field = Field::new(&self.name, self.ty.clone());
        if let Some(max_length) = self.max_length.filter(|_| self.ty == Type::String) {
            field.metadata.insert("__CHAR_VARCHAR_TYPE_STRING".to_owned(), format!("varchar({max_length})").into());
        }
        if let Some(comment) = &self.comment {
            field.metadata.insert("comment".to_owned(), comment.clone().into());
        }
        field
    }
}
