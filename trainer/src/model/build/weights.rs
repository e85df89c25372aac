//! Declares a layer's parameters, or finds those of the layer that it shares with.

use outrigger_pserver::{Init, Shape, Table};

use super::GraphBuilder;
use crate::error::{Result, quoted};
use crate::model::spec::{InitSpec, Name, WeightsSpec};
use crate::model::{Parameter, ParameterRole};

/// The pservers' limit on the number of tables.
const MAX_PARAMETERS: usize = 1024;
/// The pservers' limit on the number of values in one table.
const MAX_VALUES: u64 = 1 << 40;
/// The standard deviation of an embedding's initial values, by default.
const EMBEDDING_STD: f32 = 0.01;

/// The kind and shape of the weights that a layer needs. Two layers can share weights only if these
/// are equal.
#[derive(Clone, PartialEq)]
pub(super) struct WeightLayout {
    /// The layer's kind, as Paddle calls it.
    pub kind: &'static str,
    pub role: ParameterRole,
    /// The shape of the weight. It contains a zero if the data gives the layer no input.
    pub shape: Vec<usize>,
    /// The embedding's `rows` in the model file, if given.
    pub declared_rows: Option<u64>,
}

/// The indices of the parameters that a layer declared, or that it shares.
#[derive(Clone)]
pub(super) struct LayerWeights {
    weight_layout: WeightLayout,
    pub weight: Option<usize>,
    pub bias: Option<usize>,
}

impl<'a> GraphBuilder<'a> {
    /// Returns a layer's parameters: new ones, or those of the layer that its `share` key names.
    pub(super) fn weights(
        &mut self,
        spec: WeightsSpec<'a>,
        weight_layout: WeightLayout,
    ) -> Result<LayerWeights> {
        let weights = match spec.share {
            Some(owner) => self.shared(spec, owner, &weight_layout)?,
            None => self.declare(spec, weight_layout)?,
        };
        self.layer_weights.insert(spec.layer.get_ref(), weights.clone());
        Ok(weights)
    }

    /// Returns the parameters of the layer `owner`, if the layer of `spec` can share them.
    fn shared(
        &self,
        spec: WeightsSpec<'_>,
        owner: &Name,
        weight_layout: &WeightLayout,
    ) -> Result<LayerWeights> {
        let has_own_keys = spec.init.is_some()
            || spec.optimizer.is_some()
            || spec.l2.is_some()
            || !spec.paddle_names.is_empty();
        let name = quoted(owner.get_ref());
        let problem = match self.layer_weights.get(owner.get_ref().as_str()) {
            None => format!("shares with {name}, which is no earlier layer with weights; name one"),
            Some(weights) if weights.weight_layout != *weight_layout => format!(
                "needs {}, but {name} has {}; make them equal, or remove `share`",
                weight_layout.describe(),
                weights.weight_layout.describe()
            ),
            Some(_) if has_own_keys => {
                format!(
                    "shares the weights of {name}; set init, optimizer, l2 and paddle_names there"
                )
            }
            Some(weights) => return Ok(weights.clone()),
        };
        Err(self.refuse(spec.layer, problem))
    }

    /// Adds a layer's own weight and bias to the model.
    fn declare(
        &mut self,
        spec: WeightsSpec<'_>,
        weight_layout: WeightLayout,
    ) -> Result<LayerWeights> {
        let layer = spec.layer;
        let values = weight_layout
            .shape
            .iter()
            .fold(1usize, |values, &length| values.saturating_mul(length));
        let bias_role = match weight_layout.role {
            ParameterRole::Matrix => Some(ParameterRole::Bias),
            ParameterRole::Filters => Some(ParameterRole::FilterBias),
            _ => None,
        };
        let parameter_count = 1 + usize::from(bias_role.is_some());
        if (values as u64).saturating_mul(weight_layout.declared_rows.unwrap_or(1)) > MAX_VALUES {
            let problem = format!(
                "would have {}, over the limit of 2^40 values; make it smaller",
                weight_layout.describe()
            );
            return Err(self.refuse(layer, problem));
        } else if self.parameters.len() + parameter_count > MAX_PARAMETERS {
            let problem = format!(
                "takes the model past {MAX_PARAMETERS} weights and biases; use fewer layers"
            );
            return Err(self.refuse(layer, problem));
        } else if ![0, parameter_count].contains(&spec.paddle_names.len()) {
            return Err(self.refuse(
                layer,
                format!("has {parameter_count} parameter(s); give as many paddle_names"),
            ));
        }

        let inputs_per_output =
            if bias_role.is_some() { values / weight_layout.shape[0] } else { values };
        let fan_in = inputs_per_output.max(1) as f32;
        // The default initialization follows PyTorch's.
        let default_init = match weight_layout.role {
            ParameterRole::Embedding => Init::Normal { std: EMBEDDING_STD },
            _ => Init::Uniform { bound: 1.0 / fan_in.sqrt() },
        };
        let weight_init = spec.init.map_or(default_init, |init| match init {
            InitSpec::Zeros => Init::Constant(0.0),
            InitSpec::Constant(value) => Init::Constant(value.0),
            InitSpec::He => Init::Normal { std: (2.0 / fan_in).sqrt() },
            InitSpec::Uniform(bound) => Init::Uniform { bound: bound.0 },
            InitSpec::Normal(std) => Init::Normal { std: std.0 },
        });
        let bias_init = spec.init.map_or(default_init, |_| Init::Constant(0.0));

        // Paddle numbers the unnamed layers of each kind. Layers that share weights count once.
        let mut same_kind: Vec<_> = self
            .layer_weights
            .values()
            .filter(|weights| weights.weight_layout.kind == weight_layout.kind)
            .collect();
        same_kind.sort_by_key(|weights| (weights.weight, weights.bias));
        same_kind.dedup_by_key(|weights| (weights.weight, weights.bias));
        let paddle_default_name = format!("__{}_{}__", weight_layout.kind, same_kind.len());
        let mut add = |role, shape, init| {
            self.add_parameter(spec, &weight_layout, &paddle_default_name, role, shape, init)
        };
        let weight =
            (values > 0).then(|| add(weight_layout.role, weight_layout.shape.clone(), weight_init));
        let bias = bias_role.map(|role| add(role, vec![weight_layout.shape[0]], bias_init));
        let weights = LayerWeights { weight_layout, weight, bias };
        self.check_paddle_names(layer, &weights)?;
        Ok(weights)
    }

    /// Adds a parameter and returns its index. `paddle_default_name` is what Paddle calls such a
    /// layer if its user does not name it.
    fn add_parameter(
        &mut self,
        spec: WeightsSpec<'_>,
        weight_layout: &WeightLayout,
        paddle_default_name: &str,
        role: ParameterRole,
        shape: Vec<usize>,
        init: Init,
    ) -> usize {
        let (layer, model) = (spec.layer.get_ref().as_str(), &self.file.spec);
        let len = shape.iter().product::<usize>();
        let dense = Shape::Dense { len: len as u64 };
        let (name, table_shape, paddle_suffix, index) = match role {
            ParameterRole::Embedding => (
                layer.to_owned(),
                Shape::Sparse { width: len as u32, rows: weight_layout.declared_rows },
                "w0",
                0,
            ),
            ParameterRole::Matrix | ParameterRole::Filters => {
                (format!("{layer}.weight"), dense, "w0", 0)
            }
            ParameterRole::Bias | ParameterRole::FilterBias => {
                (format!("{layer}.bias"), dense, "wbias", 1)
            }
        };
        let paddle_names = match spec.paddle_names.get(index) {
            Some(name) => vec![name.clone()],
            None => {
                [layer, paddle_default_name].map(|layer| format!("_{layer}.{paddle_suffix}")).into()
            }
        };
        let mut table =
            Table::new(name, table_shape, init, spec.optimizer.unwrap_or(model.optimizer).into());
        table.l2 = spec.l2.or(model.regularization.l2).map_or(0.0, |l2| l2.0);
        table.clip = model.regularization.clip_value.map(|clip| clip.0);
        self.parameters.push(Parameter { table, shape, role, paddle_names });
        self.lookups.push(None);
        self.parameters.len() - 1
    }

    /// Checks that each Paddle name is unique and can be the name of a file.
    fn check_paddle_names(&self, layer: &Name, weights: &LayerWeights) -> Result<()> {
        for index in weights.weight.into_iter().chain(weights.bias) {
            let name = &self.parameters[index].paddle_names[0];
            let is_plain = (1..=90).contains(&name.len())
                && !name.starts_with('.')
                && !name.ends_with(".protobuf")
                && name.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'/');
            if !is_plain
                || self.parameters[..index].iter().any(|other| other.paddle_names[0] == *name)
            {
                let problem = format!(
                    "cannot have the Paddle name {}; use a plain file name, once, and `share` to share weights",
                    quoted(name)
                );
                return Err(self.refuse(layer, problem));
            }
        }
        Ok(())
    }
}

impl WeightLayout {
    fn describe(&self) -> String {
        let shape: Vec<_> = self.shape.iter().map(usize::to_string).collect();
        match (self.role, self.declared_rows) {
            (ParameterRole::Embedding, Some(rows)) => format!("a table of {rows}×{}", shape[0]),
            (ParameterRole::Embedding, None) => {
                format!("a table {} wide, of no declared size", shape[0])
            }
            (ParameterRole::Filters, _) => format!("filters of {}", shape.join("×")),
            _ if self.kind == "sequence_conv" => {
                format!("a sequence's filters of {}", shape.join("×"))
            }
            _ => format!("a weight of {}", shape.join("×")),
        }
    }
}
