//! Reads JPEG and PNG files, whose class is the name of the folder that they lie in.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};
use std::thread;

use image::{DynamicImage, ImageDecoder, ImageReader};

use super::{check_size, fit, native_shape};
use crate::data::catch_panic::catch_panic;
use crate::data::context::ReadContext;
use crate::data::label::read_label;
use crate::data::record::{ReadOutcome, Record, RecordReader, RowError};
use crate::data::schema::Label;
use crate::data::settings::ImageShape;
use crate::data::value::{Locale, Value};
use crate::data::walk::{ChangeTime, is_hidden, walk};
use crate::error::{Error, Location, Result};

/// The extensions of pictures. Unsupported formats are listed too, so that such a picture is
/// refused rather than skipped like a text file.
const EXTENSIONS: [&str; 11] =
    ["jpg", "jpeg", "jfif", "png", "gif", "bmp", "webp", "tif", "tiff", "heic", "avif"];
const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_THREADS: usize = 8;
/// About this many bytes of pictures are decoded at a time.
const DECODE_BATCH_BYTES: usize = 16 << 20;
const MAX_DECODE_BATCH_PICTURES: usize = 256;

/// A picture's file, and the name of its class.
pub(in crate::data) struct Picture {
    pub path: PathBuf,
    /// `None` for a picture that lies beside the class folders instead of inside one.
    pub class: Option<OsString>,
}

pub(in crate::data) fn is_picture(path: &Path) -> bool {
    path.extension()
        .is_some_and(|found| EXTENSIONS.iter().any(|known| found.eq_ignore_ascii_case(known)))
}

/// The pictures under `root`, which is a folder of classes, the folder of one class, or one
/// picture. Pictures that were added or changed after `cutoff` are left out.
pub(in crate::data) fn list(
    root: &Path,
    cutoff: Option<ChangeTime>,
) -> Result<impl Iterator<Item = Result<Picture>> + use<>> {
    let is_file = root.is_file();
    let folder = if is_file { root.with_file_name(".") } else { root.to_owned() };
    let is_class = |entry: fs::DirEntry| !is_hidden(&entry.path()) && entry.path().is_dir();
    let has_classes =
        !is_file && fs::read_dir(root).map_err(Error::unreadable(root))?.flatten().any(is_class);
    let folder_name = match folder.file_name() {
        Some(name) => Some(name.to_owned()),
        None => {
            folder.canonicalize().map_err(Error::unreadable(root))?.file_name().map(OsString::from)
        }
    };
    let default_class = folder_name.filter(|_| !has_classes);

    let is_after_cutoff = move |path: &Path| {
        cutoff.is_some_and(|cutoff| {
            fs::metadata(path).is_ok_and(|found| ChangeTime::of(&found) > cutoff)
        })
    };
    let paths = walk(root, is_hidden).filter(move |path| {
        path.as_ref().map_or(true, |path| (is_file || is_picture(path)) && !is_after_cutoff(path))
    });
    let root = root.to_owned();
    Ok(paths.map(move |path| {
        let path = path?;
        let top_folder = path
            .strip_prefix(&root)
            .ok()
            .and_then(Path::parent)
            .and_then(|top_folder| top_folder.iter().next());
        Ok(Picture {
            class: top_folder.map(OsString::from).or_else(|| default_class.clone()),
            path,
        })
    }))
}

/// The shape of the first picture that can be read.
pub(in crate::data) fn first_shape(root: &Path, cutoff: Option<ChangeTime>) -> Result<ImageShape> {
    let mut first_error = None;
    for picture in list(root, cutoff)? {
        let path = picture?.path;
        match decode(&read(&path)?) {
            Ok(picture) => {
                let channels = if picture.color().has_color() { 3 } else { 1 };
                return native_shape(channels, picture.width(), picture.height())
                    .map_err(|problem| Location::file(&path).refuse(problem));
            }
            Err(problem) => {
                first_error.get_or_insert_with(|| Location::file(&path).refuse(problem));
            }
        }
    }
    Err(first_error.unwrap_or_else(|| {
        Location::file(root).refuse("the folder holds no pictures; check that it is the right one")
    }))
}

/// A picture's bytes in the model's shape, or the reason why the picture is a bad line.
type Pixels = Result<Vec<u8>, String>;

/// Reads a folder of pictures as records, and decodes several pictures at a time.
pub(in crate::data) struct FolderReader {
    /// The pictures that have not been decoded yet.
    pictures: Box<dyn Iterator<Item = Result<Picture>>>,
    /// The pictures that have been decoded and not yet read.
    decoded: VecDeque<(Picture, Result<Pixels>)>,
    shape: ImageShape,
    label: Label,
    path: PathBuf,
}

impl FolderReader {
    pub fn open(root: &Path, cutoff: Option<ChangeTime>, context: &ReadContext) -> Result<Self> {
        Ok(Self {
            pictures: Box::new(list(root, cutoff)?.fuse()),
            decoded: VecDeque::new(),
            shape: context.schema.image.expect("a schema of pictures has a shape"),
            label: context.label(),
            path: root.to_owned(),
        })
    }

    /// Decodes the next few pictures on several threads, and keeps their order.
    fn decode_batch(&mut self) -> Result<()> {
        let shape = self.shape;
        let count = (DECODE_BATCH_BYTES / shape.values()).clamp(1, MAX_DECODE_BATCH_PICTURES);
        let pictures = self.pictures.by_ref().take(count).collect::<Result<Vec<_>>>()?;
        let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let decoded = thread::scope(|scope| {
            let mut workers = Vec::new();
            for part in pictures.chunks(pictures.len().div_ceil(threads).max(1)) {
                let work = move || {
                    part.iter().map(|picture| pixels(&picture.path, shape)).collect::<Vec<_>>()
                };
                workers.push(
                    thread::Builder::new().name("pictures".into()).spawn_scoped(scope, work)?,
                );
            }
            Ok(workers
                .into_iter()
                .flat_map(|worker| worker.join().expect("the decoder's panics are caught"))
                .collect::<Vec<_>>())
        });
        self.decoded
            .extend(pictures.into_iter().zip(decoded.map_err(Error::unreadable(&self.path))?));
        Ok(())
    }

    fn parse(
        &self,
        class: Option<OsString>,
        pixels: Pixels,
        record: &mut Record,
    ) -> Result<(), RowError> {
        record.pixels = pixels?;
        if self.label == Label::None {
            return Ok(());
        }
        let Some(class) = class else {
            return Err(RowError::BadLine(
                "the picture has no class; move it into the folder of one".to_owned(),
            ));
        };
        let Some(class) = class.to_str() else {
            return Err(RowError::Fatal(
                "the name of the picture's folder is not UTF-8; rename it".to_owned(),
            ));
        };
        read_label(Value::String(class.as_bytes()), self.label, Locale::PLAIN, record)
    }
}

impl RecordReader for FolderReader {
    fn read(&mut self, record: &mut Record) -> Result<ReadOutcome> {
        if self.decoded.is_empty() {
            self.decode_batch()?;
        }
        let Some((Picture { path, class }, pixels)) = self.decoded.pop_front() else {
            return Ok(ReadOutcome::End);
        };
        self.path = path;
        ReadOutcome::of(self.parse(class, pixels?, record), self)
    }

    fn location(&self) -> Location {
        Location::file(&self.path)
    }
}

/// Reads and decodes one picture. An I/O error is not a bad line that could be skipped, since
/// another rank may read the same file without error.
fn pixels(path: &Path, shape: ImageShape) -> Result<Pixels> {
    Ok(decode(&read(path)?).map(|picture| {
        let mut pixels = Vec::with_capacity(shape.values());
        fit(&picture, shape, &mut pixels);
        pixels
    }))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    read.map(|_| bytes).map_err(Error::unreadable(path))
}

/// Decodes a picture, and turns it upright.
fn decode(bytes: &[u8]) -> Result<DynamicImage, String> {
    let unreadable = |cause: &str| {
        format!(
            "this is no whole JPEG or PNG picture ({cause:.200}); convert, replace or remove it"
        )
    };
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err("the file is larger than the limit of 256 MiB; resize or remove it".to_owned());
    }
    if is_truncated_jpeg(bytes) {
        return Err(unreadable("it is cut short"));
    }
    let open = || ImageReader::new(Cursor::new(bytes)).with_guessed_format()?.into_decoder();
    let mut decoder = catch_panic(open).map_err(|cause| unreadable(&cause))?;
    let (width, height) = decoder.dimensions();
    check_size(width, height)?;
    let decode_upright = || {
        let orientation = decoder.orientation()?;
        let mut picture = DynamicImage::from_decoder(decoder)?;
        picture.apply_orientation(orientation);
        Ok::<_, image::ImageError>(picture)
    };
    catch_panic(decode_upright).map_err(|cause| unreadable(&cause))
}

/// Whether a JPEG file lacks its end marker. The decoder would silently fill the missing part with
/// grey.
fn is_truncated_jpeg(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    let Some(mut rest) = bytes.strip_prefix(b"\xff\xd8") else { return false };
    // Skip the segments before the scan, since a thumbnail in one of them has its own end marker.
    while let &[0xff, marker, high, low, ..] = rest
        && marker != START_OF_SCAN
    {
        let length =
            if marker == 0xff { 1 } else { 2 + usize::from(u16::from_be_bytes([high, low])) };
        rest = rest.get(length..).unwrap_or_default();
    }
    memchr::memmem::find(rest, b"\xff\xd9").is_none()
}
