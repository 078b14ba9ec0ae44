//! Tokenizes Spark SQL. Each string literal becomes one single-quoted token, with its escape sequences decoded.

use cupel_common::{Error, Result};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer, Word};

use super::dialect::SparkDialect;

/// Returns the tokens of `sql` other than white space and comments.
pub fn tokenize(sql: &str) -> Result<Vec<TokenWithSpan>> {
    let source_tokens = Tokenizer::new(&SparkDialect, sql).with_unescape(false).tokenize_with_location();
    let mut tokens: Vec<TokenWithSpan> = Vec::new();
    for TokenWithSpan { token, span } in source_tokens.map_err(Error::invalid)? {
        let adjacent_token = tokens.last_mut().filter(|last| last.span.end == span.start).map(|last| &mut last.token);
        let token = match (adjacent_token, token) {
            (_, Token::Whitespace(_)) => continue,
            // The tokenizer splits `1.5BD` into a number and a word.
            (Some(Token::Number(text, false)), Token::Word(Word { value, quote_style: None, .. })) => {
                text.push_str(&value);
                continue;
            }
            (Some(Token::Word(prefix)), Token::SingleQuotedString(text) | Token::DoubleQuotedString(text))
                if prefix.value.eq_ignore_ascii_case("r") =>
            {
                tokens.pop();
                Token::SingleQuotedString(text)
            }
            (_, Token::SingleQuotedString(text)) => Token::SingleQuotedString(unescape_string(&text, '\'')?),
            (_, Token::DoubleQuotedString(text)) => Token::SingleQuotedString(unescape_string(&text, '"')?),
            (_, Token::Word(word)) if word.quote_style.is_some() => {
                Token::Word(Word { value: word.value.replace("``", "`"), ..word })
            }
            (_, Token::ExclamationMark) => Token::make_keyword("NOT"),
            (_, token) => token,
        };
        // sqlparser needs the characters in `trim(BOTH FROM text)`.
        if let ([.., parenthesis, side], Token::Word(Word { keyword: Keyword::FROM, .. })) = (&tokens[..], &token)
            && parenthesis.token == Token::LParen
            && matches!(
                side.token,
                Token::Word(Word { keyword: Keyword::BOTH | Keyword::LEADING | Keyword::TRAILING, .. })
            )
        {
            tokens.push(TokenWithSpan { token: Token::SingleQuotedString(" ".to_owned()), span });
        }
        match (tokens.last_mut().map(|last| &mut last.token), &token) {
            (Some(Token::SingleQuotedString(text)), Token::SingleQuotedString(suffix)) => text.push_str(suffix),
            _ => tokens.push(TokenWithSpan { token, span }),
        }
    }
    Ok(tokens)
}

/// Decodes the escape sequences of a string literal that was enclosed in `quote`.
fn unescape_string(text: &str, quote: char) -> Result<String> {
    let mut decoded = String::new();
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        if character == quote {
            characters.next();
        }
        if character != '\\' {
            decoded.push(character);
            continue;
        }
        let rest = characters.as_str();
        if let Some((code, length)) = read_character_code(rest) {
            let message = format!("\\{} is not a character; write the character itself", &rest[..length]);
            decoded.push(char::from_u32(code).ok_or_else(|| Error::invalid(message))?);
            characters = rest[length..].chars();
            continue;
        }
        match characters.next() {
            Some('0') => decoded.push('\0'),
            Some('b') => decoded.push('\u{8}'),
            Some('n') => decoded.push('\n'),
            Some('r') => decoded.push('\r'),
            Some('t') => decoded.push('\t'),
            Some('Z') => decoded.push('\u{1a}'),
            Some(wildcard @ ('%' | '_')) => decoded.extend(['\\', wildcard]),
            other => decoded.extend(other),
        }
    }
    Ok(decoded)
}

/// Reads `uXXXX`, `UXXXXXXXX` or three octal digits. Returns the code point and the length of its text.
fn read_character_code(text: &str) -> Option<(u32, usize)> {
    let (range, radix) = match text.bytes().next()? {
        b'u' => (1..5, 16),
        b'U' => (1..9, 16),
        b'0' | b'1' => (0..3, 8),
        _ => return None,
    };
    let digits = text.get(range.clone()).filter(|digits| !digits.starts_with('+'))?;
    Some((u32::from_str_radix(digits, radix).ok()?, range.end))
}
