//! Samples from text.

use super::*;

const WORDS: [&str; 10] = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "good", "bad", "film", ",", "\"", "text"];

/// A word-level tokenizer that wraps a text in `[CLS]` and `[SEP]`, with `changes` to its top-level fields.
fn tokenizer(changes: serde_json::Value) -> String {
    let vocab: serde_json::Map<_, _> = WORDS.iter().zip(0..).map(|(word, id)| (word.to_string(), id.into())).collect();
    let mut json = serde_json::json!({
        "version": "1.0", "truncation": null, "padding": null, "added_tokens": [], "normalizer": null, "decoder": null,
        "pre_tokenizer": { "type": "Whitespace" },
        "post_processor": { "type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2] },
        "model": { "type": "WordLevel", "unk_token": "[UNK]", "vocab": vocab },
    });
    json.as_object_mut().unwrap().extend(changes.as_object().cloned().unwrap_or_default());
    json.to_string()
}

fn folder() -> Folder {
    let folder = Folder::new();
    folder.write("t.json", tokenizer(().into()));
    folder
}

fn table(file: &str, more: &str) -> String {
    format!("text = '{file}'\ntokenizer = 't.json'\n{more}")
}

fn taking(names: &[&str], length: usize) -> Network {
    let shape = [OPEN, length];
    network(&names.iter().map(|&name| (name, DType::I64, &shape[..])).collect_vec())
}

fn rows(sample: &Sample) -> Vec<Vec<i64>> {
    sample.inputs.iter().map(Tensor::to_i64).collect()
}

#[test]
fn each_input_gets_what_its_name_asks_for() {
    let network = taking(&["position_ids", "input_ids", "token_type_ids", "attention_mask"], OPEN);
    let folder = folder();
    folder.write("a.csv", "a,b\ngood,bad film\n");
    let sample = &folder.samples(&table("a.csv", "column = 'a'\npair-column = 'b'\nlength = 7"), &network)[0];
    let expected = [[0, 1, 2, 3, 4, 5, 6], [1, 4, 2, 5, 6, 2, 3], [0, 0, 0, 1, 1, 1, 0], [1, 1, 1, 1, 1, 1, 0]];
    assert_eq!(rows(sample), expected);
    let unusual = taking(&["words", "style"], OPEN);
    let mapped = table("a.csv", "column = 'a'\ninputs = { words = 'input_ids' }\nfill = { style = 8 }");
    assert_eq!(rows(&folder.samples(&mapped, &unusual)[0]), [[1, 4, 2], [8, 8, 8]]);
    folder.refuses(&table("a.csv", "column = 'a'"), &unusual, "nothing for input `words`");
}

#[test]
fn length_comes_from_the_table_or_the_network_and_never_from_the_tokenizer() {
    let baked = serde_json::json!({
        "truncation": { "max_length": 3, "strategy": "LongestFirst", "stride": 0, "direction": "Right" },
        "padding": { "strategy": { "Fixed": 9 }, "direction": "Left", "pad_to_multiple_of": 8, "pad_id": 3,
            "pad_type_id": 0, "pad_token": "[PAD]" },
    });
    let folder = folder();
    folder.write("t.json", tokenizer(baked)).write("a.txt", "good bad film\n");
    let feed =
        |more, length| rows(&folder.samples(&table("a.txt", more), &taking(&["input_ids", "position_ids"], length))[0]);
    assert_eq!(feed("", OPEN)[0], [1, 4, 5, 6, 2]);
    assert_eq!(feed("length = 4", OPEN)[0], [1, 4, 5, 2]);
    assert_eq!(feed("", 7), [[3, 3, 1, 4, 5, 6, 2], [0, 0, 0, 1, 2, 3, 4]]);
    folder.refuses(&table("a.txt", "length = 4"), &taking(&["input_ids"], 6), "`length` is 4");
    folder.refuses(&table("a.txt", "length = 2"), &taking(&["input_ids"], OPEN), "2 special tokens");
}

#[test]
fn a_decoder_is_padded_with_its_end_token_and_has_an_empty_past() {
    let folder = folder();
    let plain = tokenizer(serde_json::json!({ "post_processor": null })).replace("[PAD]", "<|endoftext|>");
    folder.write("t.json", plain).write("a.txt", "bad film");
    let ids = ("input_ids", DType::I32, &[OPEN, OPEN][..]);
    let network = network(&[ids, ("past_key_values.0.key", DType::F32, &[OPEN, 2, OPEN, 4])]);
    let inputs = &folder.samples(&table("a.txt", "length = 3"), &network)[0].inputs;
    assert_eq!((&inputs[0], inputs[1].shape()), (&Tensor::from_vec([1, 3], vec![5, 6, 3]), &[1, 2, 0, 4][..]));
}

#[test]
fn every_way_to_save_a_table_gives_the_same_samples() {
    let (folder, network) = (folder(), taking(&["input_ids"], OPEN));
    let by_name = "column = 'text'\nlabels = 'label'";
    folder.write("a.tsv", "text\tlabel\n\" good , film\t1\nbad\t0\n");
    let clean = folder.samples(&table("a.tsv", by_name), &network);
    assert_eq!((rows(&clean[0]), clean[0].label), (vec![vec![1, 8, 4, 7, 6, 2]], Some(1)));
    let digest = folder.digest(&table("a.tsv", by_name), &network);
    let forms = [
        ("b.tsv", "text\tlabel\n\"\"\" good , film\"\t1\nbad\t0\n", by_name),
        ("b.TSV", "bad\t0\r\n\" good , film\t1", "column = 0\nlabels = 1"),
        ("b.csv", "\u{feff}Label, Text \r\n\r\n0, \"bad\"\r\n1.0,\"\"\" good ,\r\nfilm\"\r\n,\r\n", by_name),
        ("b.csv", "Reviews\n\ntext;label\n\"\"\" good , film\";1\nbad;0\n", "labels = 'label'"),
        (
            "b.jsonl",
            "{\"text\": \"bad\", \"label\": 0}\r\n\r\n{\"Text\": \"\\\" good , film\", \"label\": \"1\"}",
            by_name,
        ),
    ];
    for (name, content, more) in forms {
        assert_eq!(folder.write(name, content).digest(&table(name, more), &network), digest, "{content}");
    }
    assert_eq!(folder.write("a.txt", "\u{feff}text\r\n \r\nbad\r\n").samples(&table("a.txt", ""), &network).len(), 2);
}

#[test]
fn ambiguous_files_are_refused_with_their_cause() {
    let cases = [
        ("a.csv", "good,1\nbad,0\n", "", "no column `text`; its first row is `good`, `1`"),
        ("a.csv", "text,label\ngood, film,1\nbad,0\n", "", "line 2 has 3 cells, not 2"),
        ("a.csv", "label,text\n1,\"good\n0,bad\n", "", "line 2: a quote is not closed"),
        ("a.csv", "label,text\n1,\"good\n0,\"bad\n", "", "line 2: a quote is not closed"),
        ("a.csv", "text,label\ngood,positive\n", "labels = 'label'", "line 2: `positive` is no label"),
        ("a.jsonl", "{\"text\": \"good\"}\n{\"txet\": \"bad\"}", "", "line 2: there is no field `text`"),
        ("a.jsonl", "[\n", "", "line 1 is not a JSON object"),
        ("a.txt", "good", "column = 'text'", "no columns"),
        ("a.parquet", "PAR1", "", "is not a .txt"),
    ];
    let (folder, network) = (folder(), taking(&["input_ids"], OPEN));
    for (name, content, more, cause) in cases {
        folder.write(name, content).refuses(&table(name, more), &network, cause);
    }
    folder.write("t.json", "{\"do_lower_case\": true}").refuses(&table("a.txt", ""), &network, "is not a tokenizer");
}

#[test]
fn damaged_files_cause_no_panic() {
    let (folder, network) = (folder(), taking(&["input_ids"], OPEN));
    let files = [
        ("a.csv", "text,label\n\"good,\n\"\"film\"\"\",1\nbad,0\n"),
        ("a.tsv", "text\tlabel\n\"good\"\t1\nbad\t0\n"),
        ("a.jsonl", "{\"text\": \"good\", \"label\": 1}\n"),
    ];
    for (name, clean) in files {
        folder.survives_mutation(name, clean.as_bytes(), &table(name, "labels = 'label'"), &network);
    }
    folder.write("a.txt", "good film").survives_mutation(
        "t.json",
        tokenizer(().into()).as_bytes(),
        &table("a.txt", ""),
        &network,
    );
}
