use std::path::Path;

use outrigger_pserver::{Init, Optimizer};

use super::*;
use crate::data::Layout;
use crate::error::Result;

const MIXED: Layout = Layout {
    numbers: 3,
    fields: 2,
    image: None,
    classes: 0,
    groups: std::collections::BTreeMap::new(),
};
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

fn build(text: &str, layout: Layout, classes: usize) -> Result<Graph> {
    Graph::new(&ModelFile::parse(Path::new("model.toml"), text.to_owned())?, layout, classes)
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
    let binary = build(MODEL, MIXED, 2).unwrap();
    assert_eq!(
        shapes(&binary),
        [("vectors", &[4][..]), ("score.weight", &[1, 11]), ("score.bias", &[1])]
    );
    assert_eq!(binary.loss, Loss::Logistic);

    let numeric = build(MODEL, Layout { fields: 0, ..MIXED }, 5).unwrap();
    assert_eq!(shapes(&numeric), [("score.weight", &[5, 3][..]), ("score.bias", &[5])]);
    assert_eq!(numeric.loss, Loss::Softmax);
}

#[test]
fn a_layer_may_have_its_own_optimizer_and_first_values() {
    let graph = build(MODEL, MIXED, 2).unwrap();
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
        ("rate = 1", "rate = -1", 3, "above 0"),
        ("rate = 0.5", "rate = 0.5, beta1 = 0.9", 10, "beta1"),
        ("[loss]", "[los]", 24, "los"),
        ("\"concat\"", "\"join\"", 14, "join"),
        ("kind = \"concat\"", "", 12, "kind ="),
        ("\"concat\"", "\"sum\"", 13, r#"adds "numbers", 3 wide, to "vectors", 8 wide"#),
        ("input = \"both\"", "input = \"score\"", 20, r#"no earlier layer is named "score""#),
        ("input = \"both\"", "input = \"categories\"", 20, "only an embedding"),
        ("input = \"both\"", "input = \"vectors\"", 13, r#"nothing uses layer "both""#),
        ("name = \"both\"", "name = \"vectors\"", 13, "is taken"),
        ("\"logits\"", "3", 26, "is 3 wide, but the data has 2 classes"),
    ] {
        let message = build(&MODEL.replace(right, wrong), MIXED, 2).err().expect(wrong).to_string();
        assert!(
            message.starts_with(&format!("model.toml:{line}: ")) && message.contains(problem),
            "{message}"
        );
    }
}
