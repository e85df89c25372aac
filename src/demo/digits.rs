//! The demo's data: noisy pictures of printed digits, 8 by 8 pixels each, the same in every run.

use std::fmt::Write;

const SIDE: usize = 8;
const GLYPH_WIDTH: usize = 5;
const GLYPH_HEIGHT: usize = 7;
/// The digits 0 to 9 side by side, with one blank column after each.
const FONT: [&str; GLYPH_HEIGHT] = [
    " ###    #    ###  ####     #  #####   ##  #####  ###   ###  ",
    "#   #  ##   #   #     #   ##  #      #        # #   # #   # ",
    "#   #   #       #     #  # #  ####  #        #  #   # #   # ",
    "#   #   #      #   ###  #  #      # ####    #    ###   #### ",
    "#   #   #     #       # #####     # #   #  #    #   #     # ",
    "#   #   #    #        #    #  #   # #   #  #    #   #    #  ",
    " ###   ###  ##### ####     #   ###   ###   #     ###   ##   ",
];
/// A pixel's value is this much if it has ink, plus noise from 0 to below `NOISE`.
const INK: u8 = 10;
const NOISE: u8 = 8;

/// A CSV file of `rows` pictures, each with its digit in the column `label`. Another `seed` gives
/// other pictures.
pub fn csv(rows: usize, seed: &str) -> String {
    let mut random = blake3::Hasher::new().update(seed.as_bytes()).finalize_xof();
    let mut below = |bound: u8| {
        let mut byte = [0];
        random.fill(&mut byte);
        byte[0] % bound
    };
    let mut csv: String = (0..SIDE * SIDE).map(|pixel| format!("pixel{pixel},")).collect();
    csv += "label\n";
    for _ in 0..rows {
        let digit = usize::from(below(10));
        // The glyph lies at a random position in the picture.
        let (left, top) = (usize::from(below(4)), usize::from(below(2)));
        for pixel in 0..SIDE * SIDE {
            let (x, y) = ((pixel % SIDE).checked_sub(left), (pixel / SIDE).checked_sub(top));
            let is_inked = x.zip(y).is_some_and(|(x, y)| has_ink(digit, x, y));
            let _ = write!(csv, "{},", below(NOISE) + if is_inked { INK } else { 0 });
        }
        let _ = writeln!(csv, "{digit}");
    }
    csv
}

fn has_ink(digit: usize, x: usize, y: usize) -> bool {
    x < GLYPH_WIDTH && y < GLYPH_HEIGHT && FONT[y].as_bytes()[digit * (GLYPH_WIDTH + 1) + x] == b'#'
}
