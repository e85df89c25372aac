use std::path::Path;

use outrigger_pserver::{Decay, Init, Optimizer, Schedule};

use super::*;
use crate::data::Layout;
use crate::error::Result;

const MODEL: &str = r#"[optimizer]
kind = "sgd"
rate = 1

[[layer]]
name = "vectors"
kind = "embedding"
input = "categories"
width = 4
optimizer = { kind = "momentum", rate = 0.5 }

[[layer]]
name = "both"
kind = "concat"
inputs = ["numbers", "vectors"]

[[layer]]
name = "score"
kind = "dense"
input = "both"
width = "logits"
init = { normal = 0.25 }

[loss]
kind = "cross_entropy"
input = "score"
"#;

/// A layout with three numbers and two fields.
fn mixed(classes: usize) -> Layout {
    Layout { numbers: 3, fields: 2, classes, ..Layout::default() }
}

fn picture(channels: usize, side: usize, classes: usize) -> Layout {
    Layout {
        numbers: channels * side * side,
        image: Some([channels, side, side]),
        classes,
        ..Layout::default()
    }
}

fn build(text: &str, layout: Layout) -> Result<Graph> {
    Graph::new(&ModelFile::parse(Path::new("model.toml"), text.to_owned())?, &layout)
}

/// Builds a model file with one layer on each line from the third, and a loss that reads the layer
/// "out".
fn build_layers(layers: &str, layout: Layout) -> Result<Graph> {
    let layers: String = layers.lines().map(|layer| format!("{{ {layer} }},\n")).collect();
    let loss = r#"loss = { kind = "cross_entropy", input = "out" }"#;
    build(
        &format!("optimizer = {{ kind = \"sgd\", rate = 1 }}\nlayer = [\n{layers}]\n{loss}"),
        layout,
    )
}

fn shapes(graph: &Graph) -> Vec<(&str, &[usize])> {
    graph
        .parameters
        .iter()
        .map(|parameter| (parameter.table.name.as_str(), &parameter.shape[..]))
        .collect()
}

#[test]
fn shapes_follow_the_data() {
    let binary = build(MODEL, mixed(2)).unwrap();
    assert_eq!(
        shapes(&binary),
        [("vectors", &[4][..]), ("score.weight", &[1, 11]), ("score.bias", &[1])]
    );
    assert_eq!(binary.loss, Loss::Logistic);

    let numeric = build(MODEL, Layout { fields: 0, ..mixed(5) }).unwrap();
    assert_eq!(shapes(&numeric), [("score.weight", &[5, 3][..]), ("score.bias", &[5])]);
    assert_eq!(numeric.loss, Loss::Softmax);
}

#[test]
fn row_wise_adagrad_has_the_defaults_of_adagrad() {
    let graph = build(&MODEL.replace("\"momentum\"", "\"rowwise_adagrad\""), mixed(2)).unwrap();
    let expected =
        Optimizer::RowWiseAdagrad { rate: 0.5, epsilon: 1e-10, initial_accumulator: 0.0 };
    assert_eq!(graph.parameters[0].table.optimizer, expected);
}

#[test]
fn a_layer_may_have_its_own_optimizer_and_initial_values() {
    let graph = build(MODEL, mixed(2)).unwrap();
    let (vectors, score) = (&graph.parameters[0].table, &graph.parameters[1].table);
    assert_eq!(vectors.optimizer, Optimizer::Momentum { rate: 0.5, momentum: 0.9 });
    assert_eq!(score.optimizer, Optimizer::Sgd { rate: 1.0 });
    assert_eq!(
        (vectors.init, score.init),
        (Init::Normal { std: 0.01 }, Init::Normal { std: 0.25 })
    );
}

#[test]
fn a_mistake_is_refused_with_its_line() {
    for (right, wrong, line, problem) in [
        ("width = 4", "widht = 4", 9, "widht"),
        ("width = 4", "", 5, "missing field `width`"),
        ("width = 4", "width = 0", 9, "from 1 to 1048576"),
        ("width = 4", "width = ", 9, ""),
        ("rate = 1", "rate = -1", 3, "0 or above"),
        ("rate = 0.5", "rate = 0.5, beta1 = 0.9", 10, "beta1"),
        ("[loss]", "[los]", 24, "los"),
        ("\"concat\"", "\"join\"", 14, "join"),
        ("kind = \"concat\"", "", 12, "kind ="),
        ("\"concat\"", "\"sum\"", 13, r#"adds "numbers", 3 wide, and "vectors", 8 wide"#),
        ("input = \"both\"", "input = \"score\"", 20, r#"no earlier layer is named "score""#),
        ("input = \"both\"", "input = \"categories\"", 20, "only an embedding"),
        ("input = \"both\"", "input = \"vectors\"", 13, r#"nothing uses layer "both""#),
        ("name = \"both\"", "name = \"vectors\"", 13, "is taken"),
        ("width = 4", "width = 4\nadmit_after = 0", 10, "from 1 to 65535"),
        ("width = 4", "width = 4\nevict_after = 9\nrows = 5", 6, "declares its rows"),
        ("\"logits\"", "1\nactivation = \"sigmoid\"", 27, "ends in a sigmoid"),
        ("\"logits\"", "3", 26, "is 3 wide, but the data has 2 classes"),
    ] {
        let message = build(&MODEL.replace(right, wrong), mixed(2)).err().expect(wrong).to_string();
        assert!(
            message.starts_with(&format!("model.toml:{line}: ")) && message.contains(problem),
            "{message}"
        );
    }
}

fn overridden(overrides: &[&str]) -> Result<ModelFile> {
    let overrides: Vec<_> = overrides.iter().map(|text| text.parse().unwrap()).collect();
    ModelFile::parse_with(Path::new("model.toml"), MODEL.to_owned(), &overrides)
}

#[test]
fn overrides_give_the_keys_of_an_edited_file() {
    let file = overridden(&[
        "optimizer.rate=9",
        "optimizer.rate = 0.25",
        "optimizer.kind=adam",
        "layer.vectors.width=5",
        "layer.vectors.optimizer={ kind = 'sgd', rate = 2 }",
        "layer.score.init.normal=0.5",
        "regularization.l2=1e-3",
        "training.batch_size=7",
    ])
    .unwrap();
    let text = MODEL
        .replace(
            "kind = \"sgd\"\nrate = 1",
            "kind = 'adam'\nrate = 0.25\n[regularization]\nl2 = 0.001",
        )
        .replace("width = 4", "width = 5")
        .replace("\"momentum\", rate = 0.5", "'sgd', rate = 2")
        .replace("normal = 0.25", "normal = 0.5");
    let edited = ModelFile::parse(Path::new("model.toml"), text).unwrap();
    assert_eq!(file.keys.to_string(), edited.keys.to_string());
    assert_eq!(file.spec.training.batch_size.get(), 7);
    assert_eq!(shapes(&Graph::new(&file, &mixed(2)).unwrap())[1], ("score.weight", &[1, 13][..]));
}

#[test]
fn an_override_may_be_written_as_a_flags_value() {
    for (short, toml) in [
        ("optimizer.rate=.1", "optimizer.rate=0.1"),
        ("optimizer.rate=1.e-3", "optimizer.rate=0.001"),
        ("data.ignore=promo", "data.ignore=['promo']"),
        ("data.ignore='a,b'", "data.ignore=['a,b']"),
        ("data.groups.user=id, age*", "data.groups.user=['id', 'age*']"),
        ("layer.both.inputs=vectors,numbers", "layer.both.inputs=['vectors', 'numbers']"),
        ("data.decimal=.", "data.decimal='.'"),
    ] {
        assert_eq!(overridden(&[short]).unwrap().keys, overridden(&[toml]).unwrap().keys);
    }
}

#[test]
fn a_wrong_override_is_refused_by_its_text() {
    for (wrong, problem) in [
        ("optimizer.rat=1", "keys in table: rat,"),
        ("optimiser.rate=1", "unknown field `optimiser`"),
        ("training.num_pases=1", "unknown field `num_pases`"),
        ("data.lable=y", "unknown field `lable`"),
        ("optimizer.rate=fast", "invalid type"),
        ("optimizer.rate=-1", "0 or above"),
        ("optimizer.rate.x=1", r#""optimizer.rate" is not a table"#),
        ("schedule.warmup=5", "kind ="),
        ("layer.scor.width=1", r#"no layer is named "scor"; use one of "vectors""#),
        ("layer.score.widht=1", "unknown field `widht`"),
        ("layer.both.inputs=['numbers', 'x']", r#"no earlier layer is named "x""#),
        ("layer.both.inputs=['numbers'", "is not TOML"),
    ] {
        let graph = overridden(&["optimizer.rate=2", wrong, "training.num_passes=2"])
            .and_then(|file| Graph::new(&file, &mixed(2)));
        let message = graph.err().expect(wrong).to_string();
        assert!(message.starts_with("model.toml: ") && message.contains(wrong), "{message}");
        assert!(message.contains(problem), "{message}");
    }
    for malformed in ["optimizer.rate", "=1", "optimizer..rate=1", "a=", "a.b.c.d.e.f.g.h.i=1"] {
        assert!(malformed.parse::<Override>().is_err(), "{malformed}");
    }
}

#[test]
fn alexnet_has_the_shapes_of_paddles() {
    let graph =
        build(include_str!("../../../examples/alexnet.toml"), picture(3, 227, 1000)).unwrap();
    let layers: Vec<usize> =
        graph.parameters.chunks(2).map(|pair| pair[0].len() + pair[1].len()).collect();
    assert_eq!(
        layers,
        [34_944, 614_656, 885_120, 1_327_488, 884_992, 37_752_832, 16_781_312, 4_097_000]
    );
    assert_eq!(layers.iter().sum::<usize>(), 62_378_344);
    assert_eq!(graph.parameters[3].paddle_names, ["_conv2.wbias", "___conv_1__.wbias"]);
    assert_eq!(graph.parameters[10].paddle_names, ["_fc6.w0", "___fc_layer_0__.w0"]);
}

#[test]
fn layers_that_share_have_one_parameter() {
    let layers = r#"name = "a", kind = "dense", input = "numbers", width = 3
        name = "b", kind = "dense", input = "a", width = 3, share = "a"
        name = "out", kind = "dot", inputs = ["a", "b"]"#;
    assert_eq!(
        shapes(&build_layers(layers, mixed(2)).unwrap()),
        [("a.weight", &[3, 3][..]), ("a.bias", &[3])]
    );
}

#[test]
fn an_interaction_finds_the_fields_behind_layers_without_weights() {
    let layers = r#"name = "a", kind = "embedding", input = "categories", width = 3
        name = "b", kind = "embedding", input = "categories", width = 3, pooling = "max"
        name = "both", kind = "sum", inputs = ["a", "b"]
        name = "thin", kind = "dropout", input = "both", rate = 0.5
        name = "all", kind = "concat", inputs = ["thin", "numbers", "a"]
        name = "pairs", kind = "dot_interaction", inputs = ["all"]
        name = "out", kind = "dense", input = "pairs", width = 1"#;
    // Five vectors make ten pairs.
    assert_eq!(shapes(&build_layers(layers, mixed(2)).unwrap())[2], ("out.weight", &[1, 10][..]));
}

#[test]
fn the_click_models_fit_tables_of_every_kind() {
    for text in [
        include_str!("../../../examples/deepfm.toml"),
        include_str!("../../../examples/dcn.toml"),
        include_str!("../../../examples/dlrm.toml"),
    ] {
        for (numbers, fields, classes) in [(3, 2, 2), (3, 0, 2), (0, 1, 2), (1, 4, 5)] {
            let graph = build(text, Layout { numbers, fields, ..mixed(classes) }).unwrap();
            assert_eq!((graph.unread_numbers, graph.unread_fields), (0, 0));
        }
    }
}

#[test]
fn a_wrong_shape_is_refused_by_the_layers_name() {
    let first = r#"name = "words", kind = "embedding", input = "categories", width = 4, pooling = "none"
        name = "wide", kind = "dense", input = "numbers", width = 5
        name = "maps", kind = "conv", input = "image", channels = 2, size = 3"#;
    for (keys, problem) in [
        (
            r#""dot", inputs = ["wide", "maps"]"#,
            r#"multiplies "wide", 5 wide, and "maps", 18 wide"#,
        ),
        (
            r#""cosine", inputs = ["words", "words"]"#,
            r#"needs two vectors, but "words" is a sequence"#,
        ),
        (r#""concat", inputs = ["wide", "words"]"#, "pool the sequence first"),
        (r#""sum", inputs = []"#, "has no inputs"),
        (
            r#""conv", input = "wide", channels = 2, size = 3"#,
            r#"needs an image, but "wide" is 5 wide"#,
        ),
        (r#""conv", input = "maps", channels = 2, size = 4"#, "needs 4×4 pixels"),
        (r#""conv", input = "maps", channels = 2, size = 2, padding = 2"#, "less than the size"),
        (r#""max_pool", input = "maps", size = 4"#, "is an image of 2×3×3"),
        (r#""lrn", input = "maps", size = 4"#, "make it odd"),
        (r#""sequence_conv", input = "wide", width = 2, size = 3"#, "needs a sequence"),
        (r#""sequence_pool", input = "maps", pooling = "max""#, "needs a sequence"),
        (
            r#""dense", input = "wide", width = 5, share = "wide""#,
            r#"a weight of 5×5, but "wide" has a weight of 5×25"#,
        ),
        (r#""dense", input = "wide", width = 5, share = "later""#, "no earlier layer with weights"),
        (r#""fm", inputs = ["words"]"#, r#"needs vectors, but "words" is a sequence"#),
        (r#""fm", inputs = ["wide"]"#, r#""wide" is a single vector"#),
        (r#""fm", inputs = []"#, "has no inputs"),
        (
            r#""dot_interaction", inputs = ["wide", "maps"]"#,
            r#"the vectors of "wide", 5 wide, and of "maps", 18 wide"#,
        ),
        (r#""cross", input = "words""#, r#"needs a vector, but "words" is a sequence"#),
        (r#""cross", input = "wide", projection = "words""#, "needs a vector"),
        (
            r#""cross", input = "wide", base = "numbers""#,
            r#"crosses "wide", 5 wide, and "numbers", 25 wide"#,
        ),
    ] {
        let layers = format!("{first}\nname = \"out\", kind = {keys}");
        let layout = Layout { fields: 1, ..picture(1, 5, 2) };
        let message = build_layers(&layers, layout).err().expect(keys).to_string();
        assert!(
            message.starts_with("model.toml:6: layer \"out\" ") && message.contains(problem),
            "{message}"
        );
    }
}

#[test]
fn a_schedule_ends_with_the_job_unless_it_says_when() {
    let schedule = |keys: &str| {
        let text = format!("schedule = {{ kind = {keys} }}\n{MODEL}");
        ModelFile::parse(Path::new("model.toml"), text)
            .map(|file| file.spec.schedule.unwrap().for_job(500))
    };
    let cosine = schedule(r#""cosine", warmup = 20, floor = 0.25"#).unwrap();
    assert_eq!(cosine, Schedule { warmup: 20, decay: Decay::Cosine { steps: 500, floor: 0.25 } });
    assert_eq!(
        schedule(r#""linear", steps = 7"#).unwrap().decay,
        Decay::Linear { steps: 7, floor: 0.0 }
    );
    assert!(
        schedule(r#""steps", at = [[9, 0.1], [3, 0.01]]"#)
            .unwrap_err()
            .to_string()
            .contains("rising")
    );
}
