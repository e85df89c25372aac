//! Declares a layer's parameters, or finds those of the layer that it shares with.

use outrigger_pserver::{Init, Shape, Table};

use super::Builder;
use crate::error::{Result, quoted};
use crate::model::spec::{InitSpec, Name, WeightsSpec};
use crate::model::{Parameter, Role};

/// The pservers' limits.
const MAX_PARAMETERS: usize = 1024;
const MAX_VALUES: u64 = 1 << 40;
const EMBEDDING_STD: f32 = 0.01;

/// What a layer needs of its weights. Two layers can share them if they need the same.
#[derive(Clone, PartialEq)]
pub(super) struct Plan {
    /// The layer's kind, as Paddle calls it.
    pub kind: &'static str,
    pub role: Role,
    /// With a zero in it, the data leaves nothing to weigh.
    pub shape: Vec<usize>,
    pub declared_rows: Option<u64>,
}

#[derive(Clone)]
pub(super) struct Owned {
    plan: Plan,
    pub weight: Option<usize>,
    pub bias: Option<usize>,
}

impl<'a> Builder<'a> {
    pub(super) fn weights(&mut self, spec: WeightsSpec<'a>, plan: Plan) -> Result<Owned> {
        let owned = match spec.share {
            Some(owner) => self.shared(spec, owner, &plan)?,
            None => self.declare(spec, plan)?,
        };
        self.owners.insert(spec.layer.get_ref(), owned.clone());
        Ok(owned)
    }

    fn shared(&self, spec: WeightsSpec<'_>, owner: &Name, plan: &Plan) -> Result<Owned> {
        let has_own_keys = spec.init.is_some()
            || spec.optimizer.is_some()
            || spec.l2.is_some()
            || !spec.paddle_names.is_empty();
        let name = quoted(owner.get_ref());
        let problem = match self.owners.get(owner.get_ref().as_str()) {
            None => format!("shares with {name}, which is no earlier layer with weights; name one"),
            Some(owned) if owned.plan != *plan => format!(
                "needs {}, but {name} has {}; make them equal, or remove `share`",
                plan.describe(),
                owned.plan.describe()
            ),
            Some(_) if has_own_keys => {
                format!(
                    "shares the weights of {name}; set init, optimizer, l2 and paddle_names there"
                )
            }
            Some(owned) => return Ok(owned.clone()),
        };
        Err(self.refuse(spec.layer, problem))
    }

    fn declare(&mut self, spec: WeightsSpec<'_>, plan: Plan) -> Result<Owned> {
        let layer = spec.layer;
        let values =
            plan.shape.iter().fold(1usize, |values, &length| values.saturating_mul(length));
        let bias_role = match plan.role {
            Role::Matrix => Some(Role::Bias),
            Role::Filters => Some(Role::FilterBias),
            _ => None,
        };
        let count = 1 + usize::from(bias_role.is_some());
        if (values as u64).saturating_mul(plan.declared_rows.unwrap_or(1)) > MAX_VALUES {
            let problem = format!(
                "would have {}, over the limit of 2^40 values; make it smaller",
                plan.describe()
            );
            return Err(self.refuse(layer, problem));
        } else if self.parameters.len() + count > MAX_PARAMETERS {
            let problem = format!(
                "takes the model past {MAX_PARAMETERS} weights and biases; use fewer layers"
            );
            return Err(self.refuse(layer, problem));
        } else if ![0, count].contains(&spec.paddle_names.len()) {
            return Err(
                self.refuse(layer, format!("has {count} parameter(s); give as many paddle_names"))
            );
        }

        let fan_in =
            if bias_role.is_some() { values / plan.shape[0] } else { values }.max(1) as f32;
        // By default as in PyTorch.
        let default = match plan.role {
            Role::Embedding => Init::Normal { std: EMBEDDING_STD },
            _ => Init::Uniform { bound: 1.0 / fan_in.sqrt() },
        };
        let weight_init = spec.init.map_or(default, |init| match init {
            InitSpec::Zeros => Init::Constant(0.0),
            InitSpec::Constant(value) => Init::Constant(value.0),
            InitSpec::He => Init::Normal { std: (2.0 / fan_in).sqrt() },
            InitSpec::Uniform(bound) => Init::Uniform { bound: bound.0 },
            InitSpec::Normal(std) => Init::Normal { std: std.0 },
        });
        let bias_init = spec.init.map_or(default, |_| Init::Constant(0.0));

        let mut earlier: Vec<_> =
            self.owners.values().filter(|owned| owned.plan.kind == plan.kind).collect();
        earlier.sort_by_key(|owned| (owned.weight, owned.bias));
        earlier.dedup_by_key(|owned| (owned.weight, owned.bias));
        let unnamed = format!("__{}_{}__", plan.kind, earlier.len());
        let mut add =
            |role, shape, init| self.add_parameter(spec, &plan, &unnamed, role, shape, init);
        let weight = (values > 0).then(|| add(plan.role, plan.shape.clone(), weight_init));
        let bias = bias_role.map(|role| add(role, vec![plan.shape[0]], bias_init));
        let owned = Owned { plan, weight, bias };
        self.check_paddle_names(layer, &owned)?;
        Ok(owned)
    }

    /// `unnamed` is what Paddle calls such a layer if its user does not name it.
    fn add_parameter(
        &mut self,
        spec: WeightsSpec<'_>,
        plan: &Plan,
        unnamed: &str,
        role: Role,
        shape: Vec<usize>,
        init: Init,
    ) -> usize {
        let (layer, model) = (spec.layer.get_ref().as_str(), &self.file.spec);
        let len = shape.iter().product::<usize>();
        let dense = Shape::Dense { len: len as u64 };
        let (name, table_shape, paddle_suffix, place) = match role {
            Role::Embedding => (
                layer.to_owned(),
                Shape::Sparse { width: len as u32, rows: plan.declared_rows },
                "w0",
                0,
            ),
            Role::Matrix | Role::Filters => (format!("{layer}.weight"), dense, "w0", 0),
            Role::Bias | Role::FilterBias => (format!("{layer}.bias"), dense, "wbias", 1),
        };
        let paddle_names = match spec.paddle_names.get(place) {
            Some(name) => vec![name.clone()],
            None => [layer, unnamed].map(|layer| format!("_{layer}.{paddle_suffix}")).into(),
        };
        let mut table =
            Table::new(name, table_shape, init, spec.optimizer.unwrap_or(model.optimizer).into());
        table.l2 = spec.l2.or(model.regularization.l2).map_or(0.0, |l2| l2.0);
        table.clip = model.regularization.clip_value.map(|clip| clip.0);
        self.parameters.push(Parameter { table, shape, role, paddle_names });
        self.lookups.push(None);
        self.parameters.len() - 1
    }

    /// Each becomes the name of a file.
    fn check_paddle_names(&self, layer: &Name, owned: &Owned) -> Result<()> {
        for index in owned.weight.into_iter().chain(owned.bias) {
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

impl Plan {
    fn describe(&self) -> String {
        let shape: Vec<_> = self.shape.iter().map(usize::to_string).collect();
        match (self.role, self.declared_rows) {
            (Role::Embedding, Some(rows)) => format!("a table of {rows}×{}", shape[0]),
            (Role::Embedding, None) => format!("a table {} wide, of no declared size", shape[0]),
            (Role::Filters, _) => format!("filters of {}", shape.join("×")),
            _ if self.kind == "sequence_conv" => {
                format!("a sequence's filters of {}", shape.join("×"))
            }
            _ => format!("a weight of {}", shape.join("×")),
        }
    }
}
