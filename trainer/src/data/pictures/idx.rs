//! Reads IDX files of grey pictures, as MNIST has them, with their labels from the file beside.

use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use image::GrayImage;

use super::{check_size, fit, native_shape};
use crate::data::bytes::{self, Bytes};
use crate::data::context::ReadContext;
use crate::data::label::read_label;
use crate::data::record::{ReadOutcome, Record, RecordReader};
use crate::data::schema::Label;
use crate::data::settings::ImageShape;
use crate::data::value::{Locale, Value};
use crate::error::{Error, Location, Result};

/// Finds the labels of an image file: those of `train-images-idx3-ubyte` are in
/// `train-labels-idx1-ubyte`, compressed or not.
pub(in crate::data) fn labels_beside(images: &Path) -> Option<PathBuf> {
    let name = images.file_name()?.to_str()?.replace("images", "labels").replace("idx3", "idx1");
    let stem = name.trim_end_matches(".gz").trim_end_matches(".zst");
    let names = [name.clone(), stem.to_owned(), format!("{stem}.gz"), format!("{stem}.zst")];
    names
        .map(|name| images.with_file_name(name))
        .into_iter()
        .find(|labels| labels != images && labels.is_file())
}

pub(in crate::data) fn shape(path: &Path) -> Result<ImageShape> {
    let (_, [_, height, width]) = IdxFile::open(path)?;
    native_shape(1, width, height).map_err(|problem| Location::file(path).refuse(problem))
}

/// Reads an IDX file of pictures, together with its file of labels.
pub(in crate::data) struct IdxReader {
    images: IdxFile,
    labels: Option<IdxFile>,
    label: Label,
    /// The count, height and width of the file's pictures.
    dimensions: [u32; 3],
    shape: ImageShape,
    /// How many pictures have been read.
    pictures_read: u32,
}

impl IdxReader {
    pub fn open(path: &Path, labels: Option<&Path>, context: &ReadContext) -> Result<Self> {
        let (images, dimensions @ [count, height, width]) = IdxFile::open(path)?;
        check_size(width, height).map_err(|problem| Location::file(path).refuse(problem))?;
        let labels = match (context.label(), labels) {
            (Label::None, _) => None,
            (_, Some(labels)) => match IdxFile::open(labels)? {
                (labels, [label_count]) if label_count == count => Some(labels),
                (_, [label_count]) => {
                    return Err(Location::file(labels).refuse(format!(
                        "there are {label_count} labels for {count} pictures; use the two files of one set"
                    )));
                }
            },
            (_, None) => {
                return Err(Location::file(path).refuse(
                    "there are no labels beside these pictures; put them there under the same name, \
                     with \"labels\" for \"images\" and \"idx1\" for \"idx3\"",
                ));
            }
        };
        let shape = context.schema.image.expect("a schema of pictures has a shape");
        Ok(Self { images, labels, label: context.label(), dimensions, shape, pictures_read: 0 })
    }
}

impl RecordReader for IdxReader {
    fn read(&mut self, record: &mut Record) -> Result<ReadOutcome> {
        let [count, height, width] = self.dimensions;
        if self.pictures_read == count {
            self.labels.iter_mut().chain([&mut self.images]).try_for_each(IdxFile::finish)?;
            return Ok(ReadOutcome::End);
        }
        self.pictures_read += 1;
        let mut picture = GrayImage::new(width, height);
        self.images.read(&mut picture, self.pictures_read)?;
        fit(&picture.into(), self.shape, &mut record.pixels);

        let mut label = [0];
        if let Some(labels) = &mut self.labels {
            labels.read(&mut label, self.pictures_read)?;
        }
        ReadOutcome::of(
            read_label(Value::Integer(label[0].into()), self.label, Locale::PLAIN, record),
            self,
        )
    }

    fn location(&self) -> Location {
        Location::line(
            &self.labels.as_ref().unwrap_or(&self.images).path,
            self.pictures_read.into(),
        )
    }
}

/// An open IDX file: a header, and then an array of unsigned bytes.
struct IdxFile {
    path: PathBuf,
    bytes: BufReader<Bytes>,
}

impl IdxFile {
    /// Opens a file of `N` dimensions, and also returns the length of each dimension.
    fn open<const N: usize>(path: &Path) -> Result<(Self, [u32; N])> {
        let mut array = Self { path: path.to_owned(), bytes: BufReader::new(bytes::open(path)?) };
        let (mut magic, mut dimensions) = ([0; 4], [[0; 4]; N]);
        array.read(&mut magic, 1)?;
        if magic != [0, 0, 8, N as u8] {
            let problem = format!(
                "this is not an IDX file of bytes in {N} dimension(s); check that it is the right one"
            );
            return Err(Location::file(path).refuse(problem));
        }
        array.read(dimensions.as_flattened_mut(), 1)?;
        Ok((array, dimensions.map(u32::from_be_bytes)))
    }

    /// Fills `out` from the file. `picture` is the number of the current picture, for messages.
    fn read(&mut self, out: &mut [u8], picture: u32) -> Result<()> {
        self.bytes.read_exact(out).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => Location::line(&self.path, picture.into())
                .refuse("the file ends at this picture, before its header says; fetch it again"),
            _ => Error::unreadable(&self.path)(cause),
        })
    }

    /// Checks that the file ends here. Reading to the end also makes a decompressor verify its
    /// checksum.
    fn finish(&mut self) -> Result<()> {
        match self.bytes.read(&mut [0]).map_err(Error::unreadable(&self.path))? {
            0 => Ok(()),
            _ => Err(Location::file(&self.path)
                .refuse("the file is longer than its header says; fetch it again")),
        }
    }
}
