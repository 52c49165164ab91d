//! CubeCL numbers a kernel's variables differently from one run to the next, which would defeat any cache.

use std::collections::HashMap;

/// `source`, with its variables, such as `v12` and `info_v7`, numbered in order of appearance.
pub fn renumbered(source: &str) -> String {
    let (mut numbers, mut pieces) = (HashMap::new(), source.split('v'));
    let mut text = String::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let (digits, rest) = piece.split_at(piece.bytes().take_while(u8::is_ascii_digit).count());
        // After a dot it is the width of a PTX vector.
        let in_word = text.ends_with(|c: char| c.is_alphanumeric() || c == '.')
            || rest.starts_with(char::is_alphabetic);
        let next = numbers.len();
        let number =
            (!in_word && !digits.is_empty()).then(|| numbers.entry(digits).or_insert(next).to_string());
        text.extend(["v", number.as_deref().unwrap_or(digits), rest]);
    }
    text
}

#[test]
fn only_variables_change() {
    assert_eq!(
        renumbered("v9 = info_v4.v4 + v9_store + conv3(v, v4, v4i16);"),
        "v0 = info_v1.v4 + v0_store + conv3(v, v1, v4i16);"
    );
}
