//! The options that this crate's messages name. The program decides how a [`Setting`] is spelled.

use outrigger_pserver::Setting;

pub(crate) const ALLOW_OTHER_GPUS: Setting = Setting("allow_other_gpus");
pub(crate) const ALLOW_UNSEEN: Setting = Setting("allow_unseen");
pub(crate) const AUC_BY: Setting = Setting("auc_by");
pub(crate) const BATCH_SIZE: Setting = Setting("batch_size");
pub(crate) const BY: Setting = Setting("by");
pub(crate) const CATEGORICAL: Setting = Setting("categorical");
pub(crate) const CHECKPOINT_URL: Setting = Setting("checkpoint_url");
pub(crate) const CLASSES: Setting = Setting("classes");
pub(crate) const CONFIG: Setting = Setting("config");
pub(crate) const DECIMAL: Setting = Setting("decimal");
pub(crate) const DELIMITER: Setting = Setting("delimiter");
pub(crate) const ENCODING: Setting = Setting("encoding");
pub(crate) const GPU_ID: Setting = Setting("gpu_id");
pub(crate) const GPU_TIMEOUT: Setting = Setting("gpu_timeout");
pub(crate) const GROUP: Setting = Setting("group");
pub(crate) const HEADER: Setting = Setting("header");
pub(crate) const IGNORE: Setting = Setting("ignore");
pub(crate) const INIT_MODEL_PATH: Setting = Setting("init_model_path");
pub(crate) const ITEMS: Setting = Setting("items");
pub(crate) const KEEP: Setting = Setting("keep");
pub(crate) const LABEL: Setting = Setting("label");
pub(crate) const LAYER: Setting = Setting("layer");
pub(crate) const LOAD_MISSING_PARAMETER_STRATEGY: Setting =
    Setting("load_missing_parameter_strategy");
pub(crate) const NO_RECALL: Setting = Setting("no_recall");
pub(crate) const NUM_PASSES: Setting = Setting("num_passes");
pub(crate) const NUM_WORKERS: Setting = Setting("num_workers");
pub(crate) const NUMERIC: Setting = Setting("numeric");
pub(crate) const OUTPUT: Setting = Setting("output");
pub(crate) const PASS: Setting = Setting("pass");
pub(crate) const RECALL_AT: Setting = Setting("recall_at");
pub(crate) const SAVE_DIR: Setting = Setting("save_dir");
pub(crate) const SCALING: Setting = Setting("scaling");
pub(crate) const SEPARATOR: Setting = Setting("separator");
pub(crate) const SEQUENCES: Setting = Setting("sequences");
pub(crate) const SET: Setting = Setting("set");
pub(crate) const SKIP_BAD_LINES: Setting = Setting("skip_bad_lines");
pub(crate) const TEST_DATA: Setting = Setting("test_data");
pub(crate) const TRAIN_DATA: Setting = Setting("train_data");
pub(crate) const TRAINER_COUNT: Setting = Setting("trainer_count");
pub(crate) const UNWEIGHTED: Setting = Setting("unweighted");
pub(crate) const USE_GPU: Setting = Setting("use_gpu");
pub(crate) const WEIGHT: Setting = Setting("weight");
