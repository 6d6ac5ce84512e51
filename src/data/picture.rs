//! Decodes an image file, and scales it as Pillow does.

use std::borrow::Cow;
use std::io::Cursor;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8, U8x3, U8x4};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};
use image::metadata::Orientation;
use image::{DynamicImage, ImageBuffer, ImageDecoder, ImageFormat, ImageReader, Limits, Pixel};

use super::source::Interpolation;
use crate::error::{Error, Result, bail};

/// The most pixels in an image, before and after scaling.
const MAX_PIXELS: u64 = 128_000_000;

/// Eight-bit pixels of one, three or four channels, as the file stores them.
pub struct Picture {
    image: DynamicImage,
    /// What turns it upright. That is done after scaling, when there is less to move.
    orientation: Orientation,
}

/// Reads the header, and refuses what is not a whole image of a size within the limit.
pub fn decoder(bytes: &[u8]) -> Result<impl ImageDecoder> {
    use ImageFormat::{Bmp, Gif, Jpeg, Png, Tiff, WebP};
    let readable = [Jpeg, Png, Bmp, WebP, Tiff, Gif];
    let Some(format) = image::guess_format(bytes).ok().filter(|format| readable.contains(format)) else {
        let message =
            if bytes.is_empty() { "the file is empty" } else { "it is not a JPEG, PNG, BMP, WebP, TIFF or GIF image" };
        return Err(Error::new(message).with_help("convert it to one of those formats, or leave it out"));
    };
    open(if format == Jpeg && !jpeg_has_end(bytes) { jpeg_with_end(bytes)?.into() } else { bytes.into() }, format)
}

fn open(bytes: Cow<'_, [u8]>, format: ImageFormat) -> Result<impl ImageDecoder> {
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_PIXELS * 8);
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(limits);
    let decoder = reader.into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    check_size([height, width])?;
    Ok(decoder)
}

fn damaged(cause: image::ImageError) -> Error {
    if let image::ImageError::Unsupported(feature) = cause {
        return Error::new(format!("this kind of image cannot be decoded ({feature})"))
            .with_help("save it as a PNG, or leave it out");
    }
    Error::new(format!("the image is cut short or damaged ({})", cause.to_string().trim()))
}

pub fn check_size([height, width]: [u32; 2]) -> Result<()> {
    if !(1..=MAX_PIXELS).contains(&(u64::from(height) * u64::from(width))) {
        bail!("{width}x{height} pixels is outside the limit of 1 pixel to {} megapixels", MAX_PIXELS / 1_000_000);
    }
    Ok(())
}

/// Adds the end marker to a JPEG that lacks nothing else. Its pixels then do not depend on what follows its last byte.
fn jpeg_with_end(bytes: &[u8]) -> Result<Vec<u8>> {
    let data = bytes.strip_suffix(&[0xff]).unwrap_or(bytes);
    let followed_by = |filler: &[u8]| [data, filler, &[0xff, 0xd9]].concat();
    let pixels = |filler| DynamicImage::from_decoder(open(followed_by(filler).into(), ImageFormat::Jpeg).ok()?).ok();
    let plain = pixels(&[]);
    if plain.is_none() || [&[0x55; 64], &[0xaa; 64]].into_iter().any(|filler| pixels(filler) != plain) {
        bail!("the image is cut short");
    }
    Ok(followed_by(&[]))
}

/// Whether an end marker follows the first scan. The decoder would paint a missing part grey.
fn jpeg_has_end(bytes: &[u8]) -> bool {
    let mut rest = &bytes[2..];
    loop {
        rest = match *rest {
            [0xff, 0xda, ..] => return rest.windows(2).rev().any(|pair| pair == [0xff, 0xd9]),
            [0xff, 0xc0..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, ..] => &rest[1..],
            [] => return false,
        };
    }
}

impl Picture {
    pub fn decode(bytes: &[u8], channels: usize) -> Result<Self> {
        let mut decoder = decoder(bytes)?;
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
        let image = match channels {
            1 if image.color().has_color() => grey(&image.into_rgb8()).into(),
            1 => image.into_luma8().into(),
            4 => image.into_rgba8().into(),
            _ => image.into_rgb8().into(),
        };
        Ok(Self { image, orientation })
    }

    fn is_sideways(&self) -> bool {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        matches!(self.orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH)
    }

    /// Its height and width when upright.
    pub fn size(&self) -> [u32; 2] {
        let (height, width) = (self.image.height(), self.image.width());
        if self.is_sideways() { [width, height] } else { [height, width] }
    }

    /// The upright pixels at this height and width, row by row.
    pub fn scaled(self, [height, width]: [u32; 2], filter: Interpolation) -> Result<Vec<u8>> {
        // Pillow scales across and then down, and rounds in between.
        let steps = [[self.size()[0], width], [height, width]];
        let steps = if self.is_sideways() { steps.map(|[height, width]| [width, height]) } else { steps };
        steps.into_iter().try_for_each(check_size)?;
        let mut image = steps.into_iter().try_fold(self.image, |image, size| resize(image, size, filter))?;
        image.apply_orientation(self.orientation);
        Ok(image.into_bytes())
    }
}

/// ITU-R 601 luma, which Pillow and OpenCV use; the image crate's own weights differ.
fn grey(colour: &image::RgbImage) -> image::GrayImage {
    ImageBuffer::from_fn(colour.width(), colour.height(), |x, y| {
        let [red, green, blue] = colour[(x, y)].0.map(f32::from);
        [(0.299 * red + 0.587 * green + 0.114 * blue + 0.5) as u8].into()
    })
}

fn resize(image: DynamicImage, [height, width]: [u32; 2], filter: Interpolation) -> Result<DynamicImage> {
    if [image.height(), image.width()] == [height, width] {
        return Ok(image);
    }
    let algorithm = match filter {
        Interpolation::Nearest => ResizeAlg::Nearest,
        Interpolation::Bilinear => ResizeAlg::Convolution(FilterType::Bilinear),
        Interpolation::Bicubic => ResizeAlg::Convolution(FilterType::CatmullRom),
        Interpolation::Lanczos => ResizeAlg::Convolution(FilterType::Lanczos3),
        Interpolation::Box => ResizeAlg::Convolution(FilterType::Box),
    };
    let options = ResizeOptions::new().resize_alg(algorithm).use_alpha(false);
    Ok(match image.color().channel_count() {
        1 => resize_as::<U8, _>(&image.into_luma8(), [height, width], &options)?.into(),
        4 => resize_as::<U8x4, _>(&image.into_rgba8(), [height, width], &options)?.into(),
        _ => resize_as::<U8x3, _>(&image.into_rgb8(), [height, width], &options)?.into(),
    })
}

/// Naming the pixel type keeps the resizer's code for all other types out of the build.
fn resize_as<T: PixelTrait, P: Pixel<Subpixel = u8>>(
    image: &ImageBuffer<P, Vec<u8>>,
    [height, width]: [u32; 2],
    options: &ResizeOptions,
) -> Result<ImageBuffer<P, Vec<u8>>> {
    let mut resized = ImageBuffer::<P, _>::new(width, height);
    let from = TypedImageRef::<T>::from_buffer(image.width(), image.height(), image).map_err(Error::new)?;
    let mut to = TypedImage::<T>::from_buffer(width, height, &mut resized).map_err(Error::new)?;
    Resizer::new().resize_typed(&from, &mut to, options).map_err(Error::new)?;
    Ok(resized)
}
