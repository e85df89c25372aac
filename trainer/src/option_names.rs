//! The options that this crate's messages name. The program decides how a [`Setting`] is spelled.

use outrigger_pserver::Setting;

pub(crate) const BATCH_SIZE: Setting = Setting("batch_size");
pub(crate) const CONFIG: Setting = Setting("config");
pub(crate) const ENCODING: Setting = Setting("encoding");
pub(crate) const GPU_ID: Setting = Setting("gpu_id");
pub(crate) const GROUP: Setting = Setting("group");
pub(crate) const IGNORE: Setting = Setting("ignore");
pub(crate) const INIT_MODEL_PATH: Setting = Setting("init_model_path");
pub(crate) const LABEL: Setting = Setting("label");
pub(crate) const LOAD_MISSING_PARAMETER_STRATEGY: Setting =
    Setting("load_missing_parameter_strategy");
pub(crate) const NUM_PASSES: Setting = Setting("num_passes");
pub(crate) const OUTPUT: Setting = Setting("output");
pub(crate) const SAVE_DIR: Setting = Setting("save_dir");
pub(crate) const SCALING: Setting = Setting("scaling");
pub(crate) const SEQUENCES: Setting = Setting("sequences");
pub(crate) const TEST_DATA: Setting = Setting("test_data");
pub(crate) const TRAINER_COUNT: Setting = Setting("trainer_count");
pub(crate) const TRAIN_DATA: Setting = Setting("train_data");
pub(crate) const USE_GPU: Setting = Setting("use_gpu");
