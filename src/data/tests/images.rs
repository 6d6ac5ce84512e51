//! Samples from images, and their labels.

use image::{DynamicImage, ImageEncoder, ImageFormat, RgbImage};

use super::*;

/// Red counts columns, green counts rows, and blue is constant.
fn ramp(width: u32, height: u32) -> DynamicImage {
    RgbImage::from_fn(width, height, |x, y| [(10 * x) as u8, (10 * y) as u8, 200].into()).into()
}

fn encoded(image: &DynamicImage, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn png(image: &DynamicImage) -> Vec<u8> {
    encoded(image, ImageFormat::Png)
}

fn tensor(bytes: &[u8], keys: &str, network: &Network) -> Tensor {
    Folder::new().write("a.png", bytes).samples(&format!("images = '.'\n{keys}"), network).remove(0).inputs.remove(0)
}

#[test]
fn layout_channels_and_type_follow_the_input() {
    let cases: [(DType, &[usize], &str, &[f32]); _] = [
        (DType::F32, &[1, 3, 1, 2], "divide = 10", &[0., 1., 0., 0., 20., 20.]),
        (DType::F32, &[OPEN, 3, 1, 2], "divide = 10\nmean = [1, 2, 4]\nstd = 2", &[-0.5, 0., -1., -1., 8., 8.]),
        (DType::U8, &[1, 1, 2, 3], "layout = 'nhwc'", &[0., 0., 200., 10., 0., 200.]),
        (DType::U8, &[1, OPEN, OPEN, 3], "channel-order = 'bgr'", &[200., 0., 0., 200., 0., 10.]),
        (DType::I8, &[OPEN, OPEN, 3], "", &[-128., -128., 72., -118., -128., 72.]),
        (DType::F16, &[1, 1, 1, 2], "divide = 1", &[23., 26.]),
        (DType::F32, &[OPEN, 1, 2], "divide = 1", &[23., 26.]),
        (DType::F32, &[1, 4, 1, 2], "", &[0., 10. / 255., 0., 0., 200. / 255., 200. / 255., 1., 1.]),
    ];
    for (dtype, shape, keys, expected) in cases {
        let found = tensor(&png(&ramp(2, 1)), keys, &network(&[("x", dtype, shape)]));
        assert_eq!((found.dtype(), &*found.to_f32()), (dtype, expected), "{shape:?} {keys}");
    }
}

#[test]
fn size_follows_the_keys_and_then_the_input() {
    let cases = [
        ([OPEN, OPEN], "", [8, 20]),
        ([OPEN, OPEN], "resize = 5", [5, 12]),
        ([OPEN, OPEN], "resize = [3, 4]", [3, 4]),
        ([OPEN, OPEN], "resize = 6\ncrop = [4, 5]", [4, 5]),
        ([OPEN, OPEN], "crop = 16", [16, 16]),
        ([4, OPEN], "", [4, 10]),
        ([6, 6], "resize = 7", [6, 6]),
    ];
    for ([height, width], keys, expected) in cases {
        assert_eq!(tensor(&png(&ramp(20, 8)), keys, &float_network(&[1, 3, height, width])).shape()[2..], expected);
    }
    let centre = tensor(&png(&ramp(7, 2)), "divide = 10", &float_network(&[1, 3, 2, 2]));
    assert_eq!(centre.to_f32()[..2], [2., 3.]);
    let unscaled = tensor(&png(&ramp(8, 8)), "divide = 10\ncrop = 2", &float_network(&[1, 3, 2, 2]));
    assert_eq!(unscaled.to_f32()[..2], [3., 4.]);
}

#[test]
fn scaling_gives_pillows_pixels() {
    let noise = image::GrayImage::from_fn(7, 5, |x, y| [((x * 97 + y * y * 61 + x * y * 29) % 256) as u8].into());
    let cases = [
        ("nearest", [0, 194, 132, 70, 244, 42, 96, 150, 208, 122, 36, 206]),
        ("bilinear", [78, 125, 120, 126, 159, 117, 125, 161, 158, 129, 79, 185]),
        ("bicubic", [76, 126, 122, 127, 162, 115, 126, 160, 163, 128, 69, 195]),
        ("lanczos", [78, 124, 127, 130, 160, 114, 129, 155, 166, 127, 65, 200]),
        ("box", [87, 118, 93, 132, 194, 120, 96, 201, 158, 107, 21, 191]),
    ];
    for (filter, expected) in cases {
        let keys = format!("resize = [3, 4]\ninterpolation = '{filter}'");
        let found = tensor(&png(&noise.clone().into()), &keys, &network(&[("x", DType::U8, &[1, 1, 3, 4])])).to_i64();
        assert!(found.iter().zip(expected).all(|(found, pillow)| found.abs_diff(pillow) <= 1), "{filter}: {found:?}");
    }
}

#[test]
fn every_way_to_save_an_image_gives_the_same_sample() {
    let (image, network, keys) = (ramp(12, 8), float_network(&[1, 3, 4, 4]), "resize = 5");
    let clean = tensor(&png(&image), keys, &network);
    let mut sideways = Vec::new();
    let mut encoder = image::codecs::png::PngEncoder::new(&mut sideways);
    let turn_clockwise = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";
    encoder.set_exif_metadata(turn_clockwise.to_vec()).unwrap();
    image.rotate270().write_with_encoder(encoder).unwrap();
    let others = [ImageFormat::Bmp, ImageFormat::WebP].map(|format| encoded(&image, format));
    for bytes in [png(&image.to_rgba8().into()), png(&image.to_rgb16().into()), sideways].into_iter().chain(others) {
        assert!(tensor(&bytes, keys, &network) == clean);
    }
    let grey = DynamicImage::from(image.to_luma16());
    assert!(tensor(&png(&grey), keys, &network) == tensor(&png(&grey.to_rgb8().into()), keys, &network));
}

#[test]
fn the_digest_follows_content_and_preprocessing() {
    let (folder, network) = (Folder::new(), float_network(&[1, 3, 2, 2]));
    folder.write("a/1.png", png(&ramp(4, 4))).write("a/2.png", png(&ramp(5, 4)));
    folder.write("b/2.png", png(&ramp(4, 4))).write("b/1.png", png(&ramp(5, 4)));
    let digest = |table: &str| folder.digest(table, &network);
    assert_eq!(digest("images = 'a'"), digest("images = 'b'\ndivide = 255\nstd = [1, 1, 1]"));
    let changes = ["", "resize = 3", "crop = 2", "mean = 0.5", "channel-order = 'bgr'", "interpolation = 'box'"];
    assert!(changes.iter().map(|keys| digest(&format!("images = 'a'\n{keys}"))).all_unique());
}

#[test]
fn other_inputs_are_filled_and_a_fixed_batch_is_stacked() {
    let inputs: [(_, _, &[usize]); _] =
        [("mask", DType::I64, &[2, OPEN, OPEN]), ("x", DType::F32, &[2, 3, 2, 5]), ("scale", DType::F32, &[OPEN, 2])];
    let folder = Folder::new();
    folder.write("a.png", png(&ramp(4, 4))).write("b.png", png(&ramp(9, 4)));
    let samples = folder.samples("images = '.'\nfill = { mask = 1, scale = [3, 4] }", &network(&inputs));
    assert_eq!((samples.len(), &samples[0].inputs[0]), (1, &Tensor::from_vec([2, 2, 5], vec![1i64; 20])));
    assert_eq!(values(&samples[0], 2), [3., 4., 3., 4.]);
    folder.refuses("images = '.'", &network(&inputs), "3 need feeding");
}

#[test]
fn unusable_images_and_keys_are_refused_with_their_cause() {
    let jpeg = encoded(&ramp(24, 24), ImageFormat::Jpeg);
    let mut vast = encoded(&ramp(1, 1), ImageFormat::Bmp);
    vast[18..26].copy_from_slice([20_000u32.to_le_bytes(); 2].as_flattened());
    let cases: [(&[u8], _, _); _] = [
        (&jpeg[..jpeg.len() - 20], "", "a.jpg: the image is cut short"),
        (b"GIF89a", "", "not a JPEG, PNG, BMP or WebP"),
        (&vast, "", "128 megapixels"),
        (&jpeg, "resize = 16384", "128 megapixels"),
        (&jpeg, "crop = 5", "another size than the network's"),
        (&jpeg, "resize = 3", "smaller than the part to keep"),
        (&jpeg, "mean = [124, 116, 104]", "add `divide = 1`"),
        (&jpeg, "mean = [1, 2]", "`mean` has 2 numbers"),
    ];
    let folder = Folder::new();
    for (bytes, keys, cause) in cases {
        folder.write("a.jpg", bytes).refuses(&format!("images = '.'\n{keys}"), &float_network(&[1, 3, 4, 4]), cause);
    }
    folder.refuses("images = '.'", &float_network(&[1, 784]), "not an image");
}

const LABELLED: &str = "images = 'val'\nlabels = 'labels.csv'";

fn labelled_folder() -> (Folder, Network) {
    let folder = Folder::new();
    folder.write("val/cat/1.png", png(&ramp(1, 1))).write("val/dog/é 2.PNG", png(&ramp(2, 2)));
    (folder, float_network(&[1, 3, 1, 1]))
}

#[test]
fn every_way_to_save_labels_gives_the_same_labels() {
    let (folder, network) = labelled_folder();
    let forms = [
        "file,label\n1.png,7\né 2.PNG,3\nabsent.png,5\n",
        "\u{feff}\"É 2.png\" ; 3\r\n\r\n 1.png;7.0",
        "Validation\nindex,Label,File\n0,7,./val/cat/1.png\n1,3,dog\\é 2.PNG\n",
        "picture,category\n1,7.000e+00\né 2,3\n",
        "7\t1.png\n3\té 2.PNG\n",
        "cat/1.png 7\ndog/é 2.PNG 3\n",
    ];
    for form in forms {
        let samples = folder.write("labels.csv", form).samples(LABELLED, &network);
        assert_eq!([samples[0].label, samples[1].label], [Some(7), Some(3)], "{form}");
    }
}

#[test]
fn doubtful_labels_are_refused() {
    let (folder, network) = labelled_folder();
    folder.write("val/dog/1.png", png(&ramp(3, 3)));
    let cases = [
        ("cat/1.png,7\né 2.PNG,3\n", "has no row for"),
        ("1.png,7\né 2.PNG,3\n", "line 1 fits both"),
        ("1.png,7\n1.png,3\n", "another label on line 1"),
        ("file,label\n1.png,cat\n", "line 2: `cat` is no label"),
        ("1.png,7,3\n", "has 3 columns"),
    ];
    for (csv, cause) in cases {
        folder.write("labels.csv", csv).refuses(LABELLED, &network, cause);
    }
}

#[test]
fn damaged_files_cause_no_panic() {
    let (folder, network) = labelled_folder();
    folder.survives_mutation("labels.csv", "file,label\n1.png,7\n\"é 2.PNG\",3\n".as_bytes(), LABELLED, &network);
    for format in [ImageFormat::Jpeg, ImageFormat::Png, ImageFormat::Bmp, ImageFormat::WebP] {
        folder.survives_mutation("a.jpg", &encoded(&ramp(9, 5), format), "images = 'a.jpg'", &network);
    }
}
