//! Zones and firewall rules, read from the files that the lab generates.

use std::collections::HashMap;
use std::error::Error;
use std::fs::read_to_string;
use std::path::Path;

const RULES_PER_REQUEST: usize = 400;

pub struct Zone {
    pub id: u32,
    first_rule: usize,
}

struct Rule {
    name: String,
    field: usize,
    needle: String,
    score: u32,
    next: usize,
}

pub struct Config {
    pub zones: HashMap<String, Zone>,
    rules: Vec<Rule>,
}

impl Config {
    pub fn load(dir: &Path) -> Result<Config, Box<dyn Error>> {
        let mut config = Config { zones: HashMap::new(), rules: Vec::new() };
        for line in read_to_string(dir.join("zones.txt"))?.lines() {
            let [host, id, first_rule] = line.split(' ').collect::<Vec<_>>()[..] else {
                return Err(format!("bad zone: {line}").into());
            };
            config.zones.insert(host.into(), Zone { id: id.parse()?, first_rule: first_rule.parse()? });
        }
        for line in read_to_string(dir.join("rules.txt"))?.lines() {
            let [name, field, needle, score, next] = line.split(' ').collect::<Vec<_>>()[..] else {
                return Err(format!("bad rule: {line}").into());
            };
            config.rules.push(Rule {
                name: name.into(),
                field: field.parse()?,
                needle: needle.into(),
                score: score.parse()?,
                next: next.parse()?,
            });
        }
        Ok(config)
    }

    /// Each rule names its successor, so the look-ups depend on each other.
    pub fn score(&self, zone: &Zone, fields: [&str; 3]) -> u32 {
        let count = self.rules.len();
        let salt = fields[0].bytes().fold(0, |hash, byte| (hash * 31 + usize::from(byte)) % count);
        let (mut at, mut score) = ((zone.first_rule + salt) % count, 0);
        for step in 1..=RULES_PER_REQUEST {
            let rule = &self.rules[at];
            if fields[rule.field].contains(&rule.needle) && !rule.name.starts_with("log") {
                score += rule.score;
            }
            at = (rule.next + salt + step) % count;
        }
        score
    }
}
