//! The demo's data: 1,797 handwritten digits of 8 by 8 pixels, which ship in the `smartcore` crate.

use std::fmt::Write;

pub const CREDIT: &str = "by E. Alpaydin and C. Kaynak (UCI repository, CC BY 4.0)";
/// Every fifth image is kept for testing.
const TEST_EVERY: usize = 5;

/// One part of the split.
pub struct Table {
    pub csv: String,
    pub rows: usize,
}

/// The training and the test images, each with its digit in the column `label`.
pub fn split() -> [Table; 2] {
    let digits = smartcore::dataset::digits::load_dataset();
    let pixels = (0..digits.num_features).map(|pixel| format!("pixel{pixel},"));
    let header = pixels.collect::<String>() + "label\n";
    let mut tables = [header.clone(), header].map(|csv| Table { csv, rows: 0 });
    let images = digits.data.chunks_exact(digits.num_features).zip(&digits.target);
    for (number, (image, digit)) in (1..).zip(images) {
        let table = &mut tables[usize::from(number % TEST_EVERY == 0)];
        for pixel in image {
            let _ = write!(table.csv, "{pixel},");
        }
        let _ = writeln!(table.csv, "{digit}");
        table.rows += 1;
    }
    tables
}
