//! Translates Java's regular expressions to those of the crate `regex`.
//!
//! In Java, `\d`, `\w`, `\s` and `(?i)` cover only ASCII, `.` excludes five line terminators, and `$` also matches
//! before a final one.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Write;
use std::rc::Rc;
use std::str::Chars;

use datafusion::common::Result;
use regex::{CaptureLocations, Regex};

use crate::sql::spark::errors::create_unsupported_error;

const LINE_TERMINATORS: [char; 5] = ['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}'];
const MAX_CACHED_PATTERNS: usize = 256;
const POSIX_CLASSES: [&str; 12] =
    ["Alnum", "Alpha", "ASCII", "Blank", "Cntrl", "Digit", "Graph", "Lower", "Print", "Punct", "Space", "Upper"];

thread_local! {
    /// Compiling a pattern takes longer than matching a batch.
    static CACHE: RefCell<HashMap<String, Rc<JavaRegex>>> = RefCell::default();
}

pub struct JavaRegex {
    /// Its `$` matches only at the end of the text.
    regex: Regex,
    /// For a pattern with `$`, a version in which that matches at the end of each line.
    line_regex: Option<Regex>,
}

impl JavaRegex {
    pub fn compile(pattern: &str) -> Result<Rc<Self>> {
        if let Some(regex) = CACHE.with_borrow(|cache| cache.get(pattern).cloned()) {
            return Ok(regex);
        }
        let create_error =
            |advice: &str| create_unsupported_error(format!("the regular expression '{pattern}'"), advice);
        let build_regex = |translation: &str| {
            Regex::new(translation).map_err(|error| create_error(error.to_string().lines().last().unwrap_or_default()))
        };
        let translation = Translator::translate(pattern, r"\z").map_err(create_error)?;
        let line_translation = Translator::translate(pattern, "(?mR:$)").map_err(create_error)?;
        let line_regex = (line_translation != translation).then(|| build_regex(&line_translation)).transpose()?;
        let regex = Rc::new(Self { regex: build_regex(&translation)?, line_regex });
        CACHE.with_borrow_mut(|cache| {
            if cache.len() >= MAX_CACHED_PATTERNS {
                cache.clear();
            }
            cache.insert(pattern.to_owned(), regex.clone());
        });
        Ok(regex)
    }

    pub fn count_groups(&self) -> usize {
        self.regex.captures_len() - 1
    }

    /// Returns the expression that matches `text` as Java's does.
    pub fn select_regex(&self, text: &str) -> Result<&Regex> {
        let Some(line_regex) = self.line_regex.as_ref().filter(|_| text.ends_with(LINE_TERMINATORS)) else {
            return Ok(&self.regex);
        };
        match text.strip_suffix("\r\n").or(text.strip_suffix(['\n', '\r'])) {
            Some(line) if !line.contains(['\n', '\r']) => Ok(line_regex),
            _ => Err(create_unsupported_error("`$` on several lines that end in a line break", r"use \\z")),
        }
    }

    /// Calls `visit` with the groups of each match in `text`, until it returns `false`. Unlike `regex`, Java finds an
    /// empty match directly after another match.
    pub fn visit_matches(&self, text: &str, mut visit: impl FnMut(&CaptureLocations) -> Result<bool>) -> Result<()> {
        let regex = self.select_regex(text)?;
        let mut groups = regex.capture_locations();
        let mut offset = 0;
        while offset <= text.len()
            && let Some(found) = regex.captures_read_at(&mut groups, text, offset)
            && visit(&groups)?
        {
            let next_character = text[found.end()..].chars().next().filter(|_| found.is_empty());
            if next_character.is_some_and(|character| character.len_utf16() > 1) {
                let construct = "an empty match before an emoji, which Java would split";
                return Err(create_unsupported_error(construct, "write + instead of *"));
            }
            offset = found.end() + next_character.map_or(usize::from(found.is_empty()), char::len_utf8);
        }
        Ok(())
    }
}

struct Translator<'a> {
    characters: Chars<'a>,
    output: String,
    ignores_case: bool,
}

/// The error is advice for the user.
type TranslationResult<T> = std::result::Result<T, &'static str>;

/// What an escape sequence stands for.
enum Escape {
    Character(char),
    Class(String),
}

impl Translator<'_> {
    /// `end_anchor` is the translation of `$`.
    fn translate(pattern: &str, end_anchor: &str) -> TranslationResult<String> {
        let flags = pattern.strip_prefix("(?").and_then(|rest| rest.split_once(')'));
        let (flags, body) =
            flags.filter(|(flags, _)| matches!(*flags, "i" | "s" | "is" | "si")).unwrap_or(("", pattern));
        let mut translator =
            Translator { characters: body.chars(), output: String::new(), ignores_case: flags.contains('i') };
        while let Some(character) = translator.characters.next() {
            match character {
                '.' if flags.contains('s') => translator.output += "(?s:.)",
                '.' => translator.output += r"[^\n\r\x{85}\x{2028}\x{2029}]",
                '$' => translator.output += end_anchor,
                _ => translator.translate_item(character)?,
            }
        }
        Ok(translator.output)
    }

    fn skip_prefix(&mut self, prefix: &str) -> bool {
        self.characters.as_str().strip_prefix(prefix).map(|rest| self.characters = rest.chars()).is_some()
    }

    fn read_until(&mut self, terminator: &str) -> Option<String> {
        let (text, rest) = self.characters.as_str().split_once(terminator)?;
        self.characters = rest.chars();
        Some(text.to_owned())
    }

    fn translate_item(&mut self, character: char) -> TranslationResult<()> {
        match character {
            '(' if self.skip_prefix("?:") => self.output += "(?:",
            '(' if ["?=", "?!", "?<=", "?<!"].iter().any(|prefix| self.skip_prefix(prefix)) => {
                return Err("replace the lookahead or lookbehind with a group, or with a second condition");
            }
            '(' if self.skip_prefix("?<") => self.output += "(?<",
            '(' if self.skip_prefix("?") => return Err("the flags are (?i) and (?s), at the start"),
            '*' | '+' | '?' | '{' => {
                self.output.push(character);
                if character == '{' {
                    let bounds = self.read_until("}").ok_or("escape the `{`")?;
                    self.output.extend([&bounds, "}"]);
                }
                if self.skip_prefix("+") {
                    return Err("remove the `+` of the possessive quantifier");
                }
            }
            '(' | ')' | '|' | '^' => self.output.push(character),
            '[' => self.translate_class()?,
            '\\' if self.skip_prefix("Q") => {
                let text = self.read_until(r"\E").ok_or(r"end \Q with \E")?;
                text.chars().for_each(|character| self.write_literal(character));
            }
            '\\' if let Some(anchor) =
                ["b", "B", "A", "z"].iter().find(|anchor| self.characters.as_str().starts_with(**anchor)) =>
            {
                self.characters.next();
                self.output.extend(["\\", anchor]);
            }
            '\\' => match self.read_escape()? {
                Escape::Character(character) => self.write_literal(character),
                Escape::Class(class) => self.output += &class,
            },
            _ => self.write_literal(character),
        }
        if self.output.ends_with("(?<") {
            let name = self.read_until(">").ok_or("end the group's name with `>`")?;
            self.output.extend([&name, ">"]);
        }
        Ok(())
    }

    fn write_literal(&mut self, character: char) {
        self.output.push('[');
        self.write_range(character, character);
        self.output.push(']');
    }

    /// Writes a range inside a class, with the other case of its ASCII letters if the pattern ignores case.
    fn write_range(&mut self, first: char, last: char) {
        const CASE_BIT: u32 = 0x20;
        let _ = write!(self.output, r"\x{{{:x}}}-\x{{{:x}}}", first as u32, last as u32);
        for letters in ['a'..='z', 'A'..='Z'].into_iter().filter(|_| self.ignores_case) {
            let [start, end] = [first.max(*letters.start()), last.min(*letters.end())].map(u32::from);
            if start <= end {
                let _ = write!(self.output, r"\x{{{:x}}}-\x{{{:x}}}", start ^ CASE_BIT, end ^ CASE_BIT);
            }
        }
    }

    fn translate_class(&mut self) -> TranslationResult<()> {
        let opening = if self.skip_prefix("^") { "[^" } else { "[" };
        self.output += opening;
        loop {
            match self.read_class_member()? {
                Escape::Class(class) => self.output += &class,
                Escape::Character(first) if !self.characters.as_str().starts_with("-]") && self.skip_prefix("-") => {
                    let Escape::Character(last) = self.read_class_member()? else { return Err("escape the `-`") };
                    self.write_range(first, last);
                }
                Escape::Character(character) => self.write_range(character, character),
            }
            if self.skip_prefix("]") {
                self.output.push(']');
                return Ok(());
            }
        }
    }

    fn read_class_member(&mut self) -> TranslationResult<Escape> {
        if self.skip_prefix("[") || self.skip_prefix("&&") {
            return Err("write one class without `[` or `&&` inside");
        }
        match self.characters.next().ok_or("end the class with `]`")? {
            '\\' => self.read_escape(),
            character => Ok(Escape::Character(character)),
        }
    }

    fn read_escape(&mut self) -> TranslationResult<Escape> {
        let letter = self.characters.next().ok_or("the last backslash escapes nothing")?;
        let create_class =
            |name: &str| Escape::Class(format!("[{}[:{name}:]]", if letter.is_uppercase() { "^" } else { "" }));
        Ok(match letter {
            'd' | 'D' => create_class("digit"),
            'w' | 'W' => create_class("word"),
            's' | 'S' => create_class("space"),
            'p' | 'P' if !self.ignores_case && self.skip_prefix("{") => {
                match self.read_until("}").unwrap_or_default() {
                    name if POSIX_CLASSES.contains(&&*name) => create_class(&name.to_lowercase()),
                    name if name.len() <= 2 => Escape::Class(format!(r"\{letter}{{{name}}}")),
                    _ => return Err(r"use a POSIX class such as \p{Alpha}, or a category such as \p{L}"),
                }
            }
            't' => Escape::Character('\t'),
            'n' => Escape::Character('\n'),
            'r' => Escape::Character('\r'),
            'f' => Escape::Character('\u{c}'),
            'x' | 'u' => {
                let digits = String::from_iter(self.characters.by_ref().take(if letter == 'x' { 2 } else { 4 }));
                let character = u32::from_str_radix(&digits, 16).ok().and_then(char::from_u32);
                Escape::Character(character.ok_or("write the character itself")?)
            }
            _ if letter.is_ascii_alphanumeric() => return Err("remove the backreference, or the unknown escape"),
            _ => Escape::Character(letter),
        })
    }
}
