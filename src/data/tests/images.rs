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
fn sizes_and_offsets_are_rounded_as_torchvision_and_transformers_do() {
    let (folder, open) = (Folder::new(), float_network(&[1, 3, OPEN, OPEN]));
    let first = |keys: &str| folder.samples(&format!("images = '.'\n{keys}"), &open).remove(0).inputs.remove(0);
    let with_file = |keys: &str| {
        folder.write("p.json", format!(r#"{{{keys}, "do_normalize": false, "rescale_factor": 0.1}}"#));
        first("preprocessor = 'p.json'")
    };
    folder.write("a.png", png(&ramp(11, 4)));
    assert_eq!(first("resize = 5").shape()[2..], [5, 13]);
    assert_eq!(with_file(r#""size": {"shortest_edge": 8, "longest_edge": 16}"#).shape()[2..], [6, 16]);
    // Seven columns are spare: torchvision starts at the fifth, and transformers at the fourth.
    assert_eq!(first("resize = 4\ncrop = 4\ndivide = 10").to_f32()[..4], [4., 5., 6., 7.]);
    assert_eq!(with_file(r#""size": 4, "crop_size": 4"#).to_f32()[..4], [3., 4., 5., 6.]);
    assert_eq!(first("preprocessor = 'p.json'\ndivide = 5").to_f32()[..4], [6., 8., 10., 12.]);
}

#[test]
fn a_preprocessor_that_leaves_something_open_is_refused() {
    let folder = Folder::new();
    folder.write("a.png", png(&ramp(4, 4)));
    let cases = [
        (r#"{"sampling_rate": 16000}"#, "says nothing of how to prepare images"),
        (r#"{"size": 4}"#, "add `divide`, `mean` and `std`"),
        (r#"{"size": {"longest_edge": 4}, "do_normalize": false}"#, "size of images cannot be told"),
        (r#"{"size": {"height": 8, "width": 8}, "do_normalize": false}"#, "images of another size"),
        (r#"{"size": 4, "image_mean": 0, "image_std": 0}"#, "`std` cannot be 0"),
    ];
    for (file, cause) in cases {
        let table = "images = '.'\npreprocessor = 'p.json'";
        folder.write("p.json", file).refuses(table, &float_network(&[1, 3, 4, 4]), cause);
    }
}

#[test]
fn a_letterbox_keeps_the_whole_image_and_pads_it() {
    let wide = png(&image::GrayImage::from_pixel(6, 2, [9].into()).into());
    let boxed = |keys, side| tensor(&wide, keys, &network(&[("x", DType::U8, &[1, 1, side, side])])).to_i64().to_vec();
    assert_eq!(boxed("letterbox = 1", 3), [1, 1, 1, 9, 9, 9, 1, 1, 1]);
    assert_eq!(boxed("letterbox = 1\nresize = 3\nanchor = 'top-left'", OPEN), [9, 9, 9, 1, 1, 1, 1, 1, 1]);
}

#[test]
fn a_jpeg_may_lack_its_end_marker_and_nothing_more() {
    let noise = RgbImage::from_fn(24, 24, |x, y| [(x * 97 + y * y * 61) as u8, (x * y * 29) as u8, 7].into());
    let (jpeg, network) = (encoded(&noise.into(), ImageFormat::Jpeg), float_network(&[1, 3, 24, 24]));
    for lost in [1, 2] {
        assert!(tensor(&jpeg[..jpeg.len() - lost], "", &network) == tensor(&jpeg, "", &network));
    }
    for lost in (8..jpeg.len() - 8).step_by(7) {
        Folder::new().write("a.jpg", &jpeg[..jpeg.len() - lost]).refuses("images = '.'", &network, "cut short");
    }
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
    let others = [ImageFormat::Bmp, ImageFormat::WebP, ImageFormat::Tiff, ImageFormat::Gif]
        .map(|format| encoded(&image, format));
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
        (b"\0\0\0\x18ftypheic", "", "not a JPEG, PNG, BMP, WebP, TIFF or GIF"),
        (&jpeg, "letterbox = 0\nresize = 5", "another size than the network's"),
        (&jpeg, "letterbox = 0\ncrop = 4", "keeps the whole image"),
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
        "/home/ada/photos/cat/1.png,7\n/home/ada/photos/cow/1.png,5\nD:\\sets\\é 2.PNG,3\n",
        "cat/1.png 7\ndog/é 2.PNG 3\n",
    ];
    for form in forms {
        let samples = folder.write("labels.csv", form).samples(LABELLED, &network);
        assert_eq!([samples[0].label, samples[1].label], [Some(7), Some(3)], "{form}");
    }
}

#[test]
fn classes_go_by_folder_or_by_name() {
    let (folder, mut network) = labelled_folder();
    folder.write("val/ant/.keep", "").write("labels.csv", "1.png,Cat\né 2.PNG,sea_dog\nabsent.png,Ant\n");
    folder.write("lines.txt", "n01 dog, sea dog\r\nn02 ant\r\nn03 cat, puss\r\n");
    folder.write("config.json", r#"{"id2label": {"0": "ant", "10": "cat", "2": "sea dog"}}"#);
    let by_folder = "images = 'val'\nlabels = 'folders'";
    let cases = [
        (by_folder.to_owned(), [1, 2]),
        (by_folder.replace("val", "val/*/*.png"), [1, 2]),
        (format!("{by_folder}\nclasses = 'lines.txt'"), [2, 0]),
        (LABELLED.to_owned(), [1, 2]),
        (format!("{LABELLED}\nclasses = 'config.json'"), [10, 2]),
    ];
    for (table, expected) in cases {
        let samples = folder.samples(&table, &network);
        assert_eq!([samples[0].label, samples[1].label], expected.map(Some), "{table}");
    }
    folder.refuses(&format!("{by_folder}\nclasses = 'config.json'"), &network, "has no class `dog`");
    folder.refuses(&by_folder.replace("val", "val/cat"), &network, "in no class's folder");
    let scores = network.add_value(Value { shape: Some(vec![Dim::Fixed(10)]), ..Value::new("y", DType::F32) });
    network[GraphId(0)].outputs.push(scores);
    folder.refuses(by_folder, &network, "the labels name 3 classes");
    folder.write("digits/10/a.png", png(&ramp(1, 1))).write("digits/2/a.png", png(&ramp(2, 2)));
    let samples = folder.samples(&by_folder.replace("val", "digits"), &network);
    assert_eq!([samples[0].label, samples[1].label], [Some(10), Some(2)]);
}

#[test]
fn doubtful_labels_are_refused() {
    let (folder, network) = labelled_folder();
    folder.write("val/dog/1.png", png(&ramp(3, 3)));
    let cases = [
        ("cat/1.png,7\né 2.PNG,3\n", "has no row for"),
        ("1.png,7\né 2.PNG,3\n", "line 1 fits both"),
        ("1.png,7\n1.png,3\n", "another label on line 1"),
        ("file,label\n1.png,-1\n", "line 2: `-1` is no label"),
        ("cat/1.png,cat\ndog/1.png,3\né 2,3\n", "`3` is an index, but `cat` is a name"),
        ("/a/1.png,7\n/b/1.png,3\n", "line 1 and line 2 both fit"),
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
    for format in
        [ImageFormat::Jpeg, ImageFormat::Png, ImageFormat::Bmp, ImageFormat::WebP, ImageFormat::Tiff, ImageFormat::Gif]
    {
        folder.survives_mutation("a.jpg", &encoded(&ramp(9, 5), format), "images = 'a.jpg'", &network);
    }
}
