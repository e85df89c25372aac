//! IDX files, and folders of JPEG and PNG files.

use std::io::Cursor;

use image::{ImageFormat, Rgb, RgbImage};

use super::*;

const IMAGES: &str = "set-images-idx3-ubyte";
const LABELS: &str = "set-labels-idx1-ubyte";
const RED: [u8; 3] = [255, 0, 0];
const BLUE: [u8; 3] = [0, 0, 255];

fn idx(sides: &[u32], bytes: &[u8]) -> Vec<u8> {
    let header = [0, 0, 8, sides.len() as u8].into_iter();
    header.chain(sides.iter().flat_map(|side| side.to_be_bytes())).chain(bytes.to_vec()).collect()
}

/// One row of pixels.
fn picture(format: ImageFormat, colours: &[[u8; 3]]) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    let picture = RgbImage::from_fn(colours.len() as u32, 1, |x, _| Rgb(colours[x as usize]));
    picture.write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

#[test]
fn idx_pictures_take_their_labels_from_the_file_beside() {
    let scratch = Scratch::new();
    scratch.write(IMAGES, idx(&[2, 1, 2], &[0, 255, 51, 102]));
    scratch.write(&format!("{LABELS}.gz"), gzip(&idx(&[2], &[7, 3])));
    for name in [IMAGES, "set-*"] {
        let dataset = scratch.open(name).unwrap();
        assert_eq!(dataset.encoding().layout().image, Some([1, 1, 2]));
        let batch = read_all(&dataset);
        assert_eq!((batch.labels, batch.numbers), (vec![1.0, 0.0], vec![0.0, 1.0, 0.2, 0.4]));
    }

    let train = scratch.open(IMAGES).unwrap();
    fs::remove_file(scratch.path(&format!("{LABELS}.gz"))).unwrap();
    assert_contains(
        &scratch.message(scratch.open(IMAGES)),
        "there are no labels beside these pictures",
    );
    assert_eq!(scratch.stream(IMAGES, &train).unwrap().rows(), 2);
}

#[test]
fn an_idx_header_is_not_believed() {
    const MAX: u32 = u32::MAX;
    for (spec, sides, labelled, problem) in [
        ("", [3, 1, 2], 3, "ubyte:3: the file ends at this picture"),
        ("", [MAX, 1, 2], MAX, "ubyte:3: the file ends at this picture"),
        ("", [2, 1, 1], 2, "longer than its header says"),
        ("", [2, 1, 2], 3, "there are 3 labels for 2 pictures"),
        ("", [2, 0, 2], 2, "cannot be a model's input"),
        ("", [2, MAX, MAX], 2, "cannot be a model's input"),
        ("image = [1, 2, 2]", [2, MAX, MAX], 2, "the limit is 1 to 67108864 pixels"),
    ] {
        let scratch = Scratch::with(spec);
        scratch.write(IMAGES, idx(&sides, &[1, 2, 3, 4]));
        scratch.write(LABELS, idx(&[labelled], &[0, 1]));
        assert_contains(&scratch.message(scratch.open(IMAGES)), problem);
    }
}

#[test]
fn a_pictures_class_is_its_folder_and_its_centre_is_kept() {
    let scratch = Scratch::new();
    scratch.write("pets/cat/a.png", picture(ImageFormat::Png, &[RED, BLUE]));
    scratch.write("pets/cat/notes.txt", "not a picture");
    scratch.write("pets/cat/._a.png", "what macOS leaves");
    scratch.write("pets/dog/old/b.PNG", picture(ImageFormat::Png, &[RED, BLUE, BLUE, RED]));
    scratch.write("pets/dog/white.jpg", picture(ImageFormat::Jpeg, &[[255; 3]; 2]));
    let dataset = scratch.open("pets").unwrap();
    assert_eq!(dataset.encoding().classes, ["cat", "dog"]);
    assert_eq!(dataset.encoding().layout().image, Some([3, 1, 2]));
    let batch = read_all(&dataset);
    assert_eq!(batch.labels, [0.0, 1.0, 1.0]);
    let planes = [[1.0, 0.0, 0.0, 0.0, 0.0, 1.0], [0.0, 0.0, 0.0, 0.0, 1.0, 1.0], [1.0; 6]];
    assert_eq!(batch.numbers, planes.concat());

    let named = scratch.share(&["pets/cat", "pets/dog/old"], SINGLE_RANK).unwrap();
    assert_eq!(named.encoding().classes, ["cat", "old"]);
    assert_eq!(scratch.stream("pets/cat/a.png", &dataset).unwrap().numbers, planes[0]);
}

#[test]
fn a_bad_picture_is_refused_by_name_or_skipped() {
    let (png, jpeg) = (picture(ImageFormat::Png, &[RED]), picture(ImageFormat::Jpeg, &[RED; 64]));
    let mut huge = png.clone();
    huge[16..24].copy_from_slice(&[60_000u32.to_be_bytes(); 2].concat());
    let checksum = crc32fast::hash(&huge[12..29]);
    huge[29..33].copy_from_slice(&checksum.to_be_bytes());
    for (name, content, problem) in [
        ("pets/dog/c.png", &png[..png.len() - 20], "no whole JPEG or PNG"),
        ("pets/dog/c.jpg", &jpeg[..jpeg.len() - 4], "it is cut short"),
        ("pets/dog/c.gif", b"GIF89a", "no whole JPEG or PNG"),
        ("pets/dog/c.png", &huge, "60000 by 60000"),
        ("pets/stray.png", &png, "the picture has no class"),
    ] {
        let scratch = Scratch::new();
        scratch.write("pets/cat/a.png", &png);
        scratch.write("pets/dog/b.png", &png);
        scratch.write(name, content);
        let message = scratch.message(scratch.open("pets"));
        assert!(message.starts_with(name) && message.contains(problem), "{message}");
        let size = scratch.skipping_bad_lines().open("pets").unwrap().size();
        assert_eq!((size.records, size.skipped), (2, 1));
    }
}
