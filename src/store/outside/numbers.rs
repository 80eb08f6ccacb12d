//! Parses numbers as spreadsheets write them. The decimal mark may be a point or a comma, and the other one
//! may then separate thousands.

use crate::model::Amount;
use anyhow::{Result, bail};

/// The thousands separators that can't be a decimal mark: spaces of three kinds, and apostrophes.
const THOUSANDS_SEPARATORS: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '’'];

/// A number whose decimal mark is not yet known.
#[derive(Debug)]
pub struct WrittenNumber<'t> {
    text: &'t str,
    sign: Option<char>,
    /// The digits with their points and commas, and without other separators.
    digits: String,
    exponent: &'t str,
    unit: &'t str,
}

impl<'t> WrittenNumber<'t> {
    /// Splits a cell into its sign, digits, exponent and unit, or returns `None` if the cell is not a number.
    pub fn split(text: &'t str) -> Option<WrittenNumber<'t>> {
        let sign = text.chars().next().filter(|c| ['+', '-', '−'].contains(c));
        let rest = text[sign.map_or(0, char::len_utf8)..].trim_start();
        let end = rest.find(|c: char| {
            !c.is_ascii_digit() && !['.', ','].contains(&c) && !THOUSANDS_SEPARATORS.contains(&c)
        });
        let (digits, rest) = rest.split_at(end.unwrap_or(rest.len()));
        let has_exponent = rest.strip_prefix(['e', 'E']).is_some_and(|power| power.parse::<i32>().is_ok());
        let (exponent, unit) = if has_exponent { (rest, "") } else { ("", rest.trim()) };
        let is_unit = Amount::is_unit(unit) || unit.chars().all(|c| c.is_alphabetic() || "%/°×".contains(c));
        let grouped_well = digits
            .trim_end()
            .split(THOUSANDS_SEPARATORS)
            .skip(1)
            .all(|group| group.split(['.', ',']).next().is_some_and(|whole| whole.len() == 3));
        let written =
            WrittenNumber { text, sign, digits: digits.replace(THOUSANDS_SEPARATORS, ""), exponent, unit };
        (is_unit && grouped_well && ['.', ','].iter().any(|&mark| written.with_mark(mark).is_some()))
            .then_some(written)
    }

    /// The value if `mark` is the decimal mark, or `None` if the other mark does not then divide the digits
    /// into groups of three.
    fn with_mark(&self, mark: char) -> Option<f64> {
        let (whole, fraction) = self.digits.split_once(mark).unwrap_or((&self.digits, ""));
        let groups: Vec<&str> = whole.split(if mark == '.' { ',' } else { '.' }).collect();
        let valid_first_group = (1..=3).contains(&groups[0].len()) && !groups[0].starts_with('0');
        let in_threes =
            groups.len() == 1 || valid_first_group && groups[1..].iter().all(|group| group.len() == 3);
        let value: f64 = format!("{}.{fraction}{}", groups.concat(), self.exponent).parse().ok()?;
        (in_threes && value.is_finite()).then_some(if self.sign.is_some_and(|sign| sign != '+') {
            -value
        } else {
            value
        })
    }

    /// The value, if it is written without a decimal mark.
    pub fn whole(&self) -> Option<f64> {
        self.digits.parse::<u64>().ok().map(|whole| whole as f64)
    }

    /// The number's value and unit, given the file's decimal mark if that is known. `column_unit` applies
    /// unless the cell has a unit of its own.
    pub fn amount(&self, mark: Option<char>, column_unit: &str) -> Result<Amount> {
        let value = match (mark, self.with_mark('.'), self.with_mark(',')) {
            (Some('.'), Some(value), _) | (Some(','), _, Some(value)) => value,
            (None, Some(a), Some(b)) if a == b => a,
            (None, Some(a), Some(b)) => bail!(
                "`{}` is ambiguous: it could be {a} or {b}; leave out thousands separators, or give it another decimal",
                self.text
            ),
            _ => bail!("`{}` has another decimal mark than the numbers before it; use one mark", self.text),
        };
        let own = Amount::new(value, self.unit);
        let of_column = Amount::new(value, column_unit);
        let amount = match self.unit {
            "" => of_column,
            // A cell with only a multiplier, such as `12k`, still takes its column's unit.
            _ if own.unit.is_empty() => Amount { unit: of_column.unit, ..own },
            _ => own,
        };
        Ok(Amount { signed: self.sign.is_some(), ..amount })
    }
}

/// The file's decimal mark, judged by the first number that can be read in only one way.
pub fn decimal_mark<'w>(
    mut numbers: impl Iterator<Item = &'w WrittenNumber<'w>> + Clone,
    delimiter: u8,
) -> Option<char> {
    let unambiguous_mark =
        numbers.clone().find_map(|number| match (number.with_mark('.'), number.with_mark(',')) {
            (Some(_), None) => Some('.'),
            (None, Some(_)) => Some(','),
            _ => None,
        });
    // A comma-separated file whose numbers hold no commas is taken to use decimal points.
    unambiguous_mark
        .or((delimiter == b',' && numbers.all(|number| !number.digits.contains(','))).then_some('.'))
}
