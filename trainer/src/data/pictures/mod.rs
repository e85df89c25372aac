//! Brings pictures of any size and colour to the one shape that the model reads.

pub(super) mod folder;
pub(super) mod idx;

use image::imageops::{self, FilterType};
use image::{DynamicImage, ImageBuffer, Luma, Pixel, Rgb};

use super::settings::ImageShape;

const MAX_PIXELS: u64 = 64 << 20;

fn check_size(width: u32, height: u32) -> Result<(), String> {
    match u64::from(width) * u64::from(height) {
        1..=MAX_PIXELS => Ok(()),
        _ => Err(format!(
            "the picture is {width} by {height}, and the limit is 1 to {MAX_PIXELS} pixels; resize or remove it"
        )),
    }
}

/// The input shape of a model that takes pictures of this size unchanged.
fn native_shape(channels: usize, width: u32, height: u32) -> Result<ImageShape, String> {
    ImageShape::try_from([channels, height as usize, width as usize]).map_err(|_| {
        format!("a picture of {width} by {height} cannot be a model's input; set `image` in the model file's [data]")
    })
}

/// Appends the picture's bytes, one channel after another. Transparency is dropped.
fn fit(picture: &DynamicImage, shape: ImageShape, out: &mut Vec<u8>) {
    match shape.0[0] {
        1 => fit_pixels(picture.to::<Luma<u8>>(), shape, out),
        _ => fit_pixels(picture.to::<Rgb<u8>>(), shape, out),
    }
}

fn fit_pixels<P: Pixel<Subpixel = u8> + 'static>(
    mut picture: ImageBuffer<P, Vec<u8>>,
    shape: ImageShape,
    out: &mut Vec<u8>,
) {
    let [channels, height, width] = shape.0.map(|side| side as u32);
    if picture.dimensions() != (width, height) {
        // Cropping first keeps the work small, however long and thin the picture is.
        let scaled = |side: u32, to: u32, from: u32| {
            (u64::from(side) * u64::from(to) + u64::from(from / 2)) / u64::from(from)
        };
        let (full_width, full_height) = picture.dimensions();
        let kept_width = scaled(full_height, width, height).clamp(1, full_width.into()) as u32;
        let kept_height = scaled(full_width, height, width).clamp(1, full_height.into()) as u32;
        let (left, top) = ((full_width - kept_width) / 2, (full_height - kept_height) / 2);
        let centre = imageops::crop_imm(&picture, left, top, kept_width, kept_height);
        // Triangle is the only smoothing filter that needs no sine or exponential, whose results
        // differ between hosts.
        picture = imageops::resize(&*centre, width, height, FilterType::Triangle);
    }
    for channel in 0..channels as usize {
        out.extend(picture.as_raw().iter().skip(channel).step_by(channels as usize));
    }
}
