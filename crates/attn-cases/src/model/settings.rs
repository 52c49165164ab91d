//! The keys of a language model in a `config.json`, and its family's defaults for those that are left out.

use attn_spec::{Error, Result};
use jiter::JsonValue;
use serde_json::{Map, Value};
use std::sync::LazyLock;

pub type Object = Map<String, Value>;

/// Where a multimodal model keeps its language model.
const NESTS: [&str; 4] = ["text_config", "llm_config", "language_config", "thinker_config"];

/// The defaults of transformers' config classes, under lists of model types. As in a file, a null `head_dim` is
/// `hidden_size / heads`, and a null `num_key_value_heads` is one for each head. A key that is absent has no default.
static FAMILIES: LazyLock<Map<String, Value>> =
    LazyLock::new(|| serde_json::from_str(include_str!("families.json")).expect("the table is JSON"));

/// JSON as Python reads it, in which `32.0` is 32 and `NaN` is no value.
fn plain(json: &JsonValue) -> Value {
    match json {
        JsonValue::Null => Value::Null,
        JsonValue::Bool(flag) => (*flag).into(),
        JsonValue::Int(number) => (*number).into(),
        JsonValue::BigInt(_) => i64::MAX.into(),
        JsonValue::Float(number) if number.trunc() == *number => (*number as i64).into(),
        JsonValue::Float(number) => (*number).into(),
        JsonValue::Str(text) => text.as_ref().into(),
        JsonValue::Array(items) => items.iter().map(plain).collect(),
        JsonValue::Object(entries) => {
            entries.iter().map(|(key, value)| (key.as_ref(), plain(value))).collect()
        }
    }
}

#[derive(Clone)]
pub struct Settings {
    /// The `model_type`, or "none" for a file that names no family.
    pub family: String,
    /// What holds for one layer, if anything, then the language model's own keys.
    pub given: Vec<Object>,
    defaults: Option<&'static Object>,
}

impl Settings {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let unusable =
            |cause| Error::invalid("model", format_args!("an unusable file ({cause})"), "a config.json");
        let text = encoding_rs::UTF_8.decode(bytes).0;
        let json = JsonValue::parse(text.as_bytes(), true);
        let Value::Object(mut own) =
            plain(&json.map_err(|cause| unusable(cause.description(text.as_bytes())))?)
        else {
            return Err(unusable("not an object".into()));
        };
        let named =
            |level: &Object, key| level.get(key)?.as_str().filter(|name| !name.is_empty()).map(Value::from);
        while let Some(mut inner) =
            NESTS.iter().find_map(|key| own.get(*key)?.as_object().filter(|nest| !nest.is_empty())).cloned()
        {
            for key in ["model_type", "dtype", "torch_dtype"] {
                inner.insert(key.into(), named(&inner, key).or(named(&own, key)).unwrap_or_default());
            }
            own = inner;
        }
        let family = named(&own, "model_type");
        let family = family.as_ref().and_then(Value::as_str).unwrap_or("none").to_owned();
        let listed = FAMILIES.iter().find(|(types, _)| types.split(' ').any(|listed| listed == family));
        Ok(Self { family, given: vec![own], defaults: listed.and_then(|(_, defaults)| defaults.as_object()) })
    }

    /// The settings of a layer that has some of its own.
    pub fn with(&self, overrides: &Object) -> Self {
        let mut layer = self.clone();
        layer.given.insert(0, overrides.clone());
        layer
    }

    /// What the file itself gives, null included, under one of a key's `spellings`. They must agree.
    pub fn in_file(&self, spellings: &[&'static str]) -> Result<Option<(&'static str, &Value)>> {
        let mut null = None;
        for level in &self.given {
            let entries = spellings.iter().filter_map(|key| Some((*key, level.get(*key)?)));
            let (nulls, values): (Vec<_>, Vec<_>) = entries.partition(|entry| entry.1.is_null());
            if let Some(&(first, value)) = values.first() {
                return match values.iter().find(|other| other.1 != value) {
                    Some((key, other)) => {
                        Err(Error::invalid(key, other, format_args!("{value}, like {first}")))
                    }
                    None => Ok(Some((first, value))),
                };
            }
            null = null.or(nulls.first().copied());
        }
        Ok(null)
    }

    /// A key's value in the file, or else its default, or else the file's null.
    pub fn get(&self, spellings: &[&'static str]) -> Result<Option<(&'static str, &Value)>> {
        let given = self.in_file(spellings)?;
        let default = self.defaults.and_then(|defaults| Some((spellings[0], defaults.get(spellings[0])?)));
        Ok(given.filter(|entry| !entry.1.is_null()).or(default).or(given))
    }

    /// The value of a key that is not null, as `read` understands it.
    pub fn read<'a, T>(
        &'a self,
        spellings: &[&'static str],
        accepted: &str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let entry = self.get(spellings)?.filter(|entry| !entry.1.is_null());
        entry.map(|(key, value)| read(value).ok_or_else(|| Error::invalid(key, value, accepted))).transpose()
    }

    pub fn flag(&self, key: &'static str) -> Result<Option<bool>> {
        self.read(&[key], "true or false", |value| {
            value.as_bool().or(value.as_u64().map(|number| number != 0))
        })
    }

    pub fn count(&self, spellings: &[&'static str]) -> Result<Option<usize>> {
        self.read(spellings, "a count", |value| value.as_u64().filter(|count| *count > 0)?.try_into().ok())
    }

    pub fn required(&self, spellings: &[&'static str]) -> Result<usize> {
        self.count(spellings)?.ok_or_else(|| self.missing(spellings[0]))
    }

    /// A count that null leaves to the usual rule. With no default, its absence could mean anything.
    pub fn count_or_null(&self, spellings: &[&'static str]) -> Result<Option<usize>> {
        self.get(spellings)?.ok_or_else(|| self.missing(spellings[0]))?;
        self.count(spellings)
    }

    pub fn missing(&self, key: &str) -> Error {
        Error::invalid(
            key,
            "nothing",
            format_args!("a value, as no default is known for model_type {}", self.family),
        )
    }
}
