//! The formats against literal bytes, against each other, and against damage.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::thread::{self, JoinHandle};

use bytemuck::cast_slice;
use outrigger_pserver::{
    Checkpoint, Client, ClientOptions, Init, Job, Optimizer, Pserver, SERVICE, Severity, Shape,
    Stopper, Table, Want,
};
use outrigger_transport::{Options, TransportKind};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

use super::input::InputFile;
use super::native::{self, Safetensors};
use super::output::OutputFile;
use super::scoring::RowLookup;
use super::sources::{CheckpointSource, KeyOrder, LiveSource, WeightSource};
use super::tables::{FoundRows, SavedTables};
use super::{LoadPlan, MissingParameter, SavedModel, StartingModel, paddle};
use crate::error::{Error, Result};
use crate::model::{Parameter, ParameterRole};

fn parameter(name: &str, role: ParameterRole, table: Shape, shape: &[usize]) -> Parameter {
    let table = Table::new(name, table, Init::Uniform { bound: 1.0 }, Optimizer::Sgd { rate: 1.0 });
    Parameter { table, shape: shape.to_vec(), role, paddle_names: vec![format!("_{name}")] }
}

fn dense(name: &str, role: ParameterRole, shape: &[usize]) -> Parameter {
    parameter(name, role, Shape::Dense { len: shape.iter().product::<usize>() as u64 }, shape)
}

fn embedding(name: &str, rows: Option<u64>, width: u32) -> Parameter {
    parameter(name, ParameterRole::Embedding, Shape::Sparse { width, rows }, &[width as usize])
}

/// The parameters of a dense layer with two inputs and three outputs.
fn layer() -> [Parameter; 2] {
    [dense("w", ParameterRole::Matrix, &[3, 2]), dense("b", ParameterRole::Bias, &[3])]
}

/// A job of one trainer, with a pserver of its own.
struct TestJob<'a> {
    parameters: &'a [Parameter],
    client: Client,
    pserver: Option<(Stopper, JoinHandle<()>)>,
    folder: TempDir,
}

impl<'a> TestJob<'a> {
    fn new(parameters: &'a [Parameter], shards: usize, seed: u64) -> Self {
        let options = Options::new(TransportKind::Tcp.open().unwrap(), SERVICE);
        let (folder, any_port) = (TempDir::new().unwrap(), "127.0.0.1:0".parse().unwrap());
        let pserver = Pserver::bind(&any_port, shards, folder.path(), &options).unwrap();
        let addresses = pserver.addresses().into_iter().map(Into::into).collect();
        let pserver = Some((pserver.stopper(), thread::spawn(|| drop(pserver.run()))));
        let mut client = Client::connect(&ClientOptions::new(addresses, 0), &options).unwrap();
        let tables = parameters.iter().map(|parameter| parameter.table.clone()).collect();
        let mut job = Job::new(1, tables);
        job.seed = seed;
        client.join(&job).unwrap();
        Self { parameters, client, pserver, folder }
    }

    /// Loads the steps in reverse, to show that any step may be asked for first.
    fn load(&mut self, load_plan: LoadPlan) -> Result<()> {
        (0..load_plan.steps()).rev().try_for_each(|step| {
            let values = load_plan.values(step, &self.client)?;
            Ok(self.client.load(values, Vec::new)?)
        })
    }

    fn load_file(&mut self, bytes: &[u8]) -> Result<()> {
        self.load(plan(bytes, self.parameters, MissingParameter::Fail)?)
    }

    fn set_rows(&mut self, table: usize, keys: &[u64], value: fn(u64) -> f32) {
        let (keys, width) = (self.client.route(keys).unwrap(), self.parameters[table].len());
        let rows: Vec<_> =
            keys.distinct().iter().flat_map(|&key| vec![value(key); width]).collect();
        let rows = self.client.pool().copy(&rows).unwrap();
        self.client
            .load(vec![outrigger_pserver::Gradient::Rows(table, keys, rows)], Vec::new)
            .unwrap();
    }

    fn dense(&mut self, table: usize) -> Vec<f32> {
        self.client.pull(&[Want::Dense(table)]).unwrap().values[0].as_slice().to_vec()
    }

    fn row(&mut self, table: usize, key: u64) -> Vec<f32> {
        let keys = self.client.route(&[key]).unwrap();
        self.client.pull(&[Want::Rows(table, &keys)]).unwrap().values[0].as_slice().to_vec()
    }

    fn tar(&mut self) -> Vec<u8> {
        written_bytes(|output| {
            paddle::write(&mut LiveSource(&mut self.client), self.parameters, 0, &output)
        })
    }

    fn safetensors(&mut self) -> Vec<u8> {
        written_bytes(|output| {
            write_native(&mut LiveSource(&mut self.client), self.parameters, output)
        })
    }
}

impl Drop for TestJob<'_> {
    fn drop(&mut self) {
        let (stopper, thread) = self.pserver.take().unwrap();
        stopper.stop();
        thread.join().unwrap();
    }
}

fn write_native(
    source: &mut dyn WeightSource,
    parameters: &[Parameter],
    output: OutputFile,
) -> Result<u64> {
    native::write(
        source,
        parameters,
        0,
        native::Contents::Model,
        &serde_json::json!({"seed": 0}),
        &output,
    )
}

/// Runs `write` on a temporary file, and returns the file's bytes.
fn written_bytes(write: impl FnOnce(OutputFile<'_>) -> Result<u64>) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let size = write(OutputFile::new(file.as_file(), file.path())).unwrap();
    let bytes = fs::read(file).unwrap();
    assert_eq!(bytes.len() as u64, size);
    bytes
}

/// Calls `open` on a file with these bytes, and then removes the file. What was opened must still
/// work.
fn with_file<T>(bytes: &[u8], open: impl FnOnce(PathBuf) -> T) -> T {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("model"), bytes).unwrap();
    open(folder.path().join("model"))
}

fn plan(bytes: &[u8], parameters: &[Parameter], missing: MissingParameter) -> Result<LoadPlan> {
    with_file(bytes, |path| StartingModel::open(&path))?.plan_for(parameters, None, missing)
}

fn open_native(bytes: &[u8]) -> Result<Safetensors> {
    with_file(bytes, |path| Safetensors::open(InputFile::open(&path)?, |_| {}))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Builds a tar without end blocks, as Paddle's `to_tar` does.
fn tar_of(members: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, bytes) in members {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        builder.append_data(&mut header, name, bytes.as_slice()).unwrap();
    }
    builder.get_ref().clone()
}

fn members_of(tar: &[u8]) -> Vec<(String, Vec<u8>)> {
    let read = |member: std::io::Result<tar::Entry<'_, &[u8]>>| {
        let (mut member, mut bytes) = (member.unwrap(), Vec::new());
        std::io::copy(&mut member, &mut bytes).unwrap();
        (member.path().unwrap().display().to_string(), bytes)
    };
    tar::Archive::new(tar).entries().unwrap().map(read).collect()
}

fn parameter_file<T: bytemuck::Pod>(values: &[T]) -> Vec<u8> {
    [cast_slice(&[0, size_of::<T>() as u32, values.len() as u32, 0]), cast_slice::<_, u8>(values)]
        .concat()
}

/// The tar members that hold the parameters of `layer`.
fn members() -> [(&'static str, Vec<u8>); 4] {
    [
        ("_w", parameter_file(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])),
        ("_w.protobuf", b"\x0a\x02_w\x10\x06\x48\x02\x48\x03".to_vec()),
        ("_b", parameter_file(&[7.0f32, 8.0, 9.0])),
        ("_b.protobuf", b"\x0a\x02_b\x10\x03\x48\x01\x48\x03".to_vec()),
    ]
}

/// Builds a safetensors file without our metadata, as another program would.
fn foreign_safetensors(tensors: &[(&str, Dtype, &[usize], &[u8])]) -> Vec<u8> {
    let view = |&(name, dtype, shape, data): &(_, _, &[usize], _)| {
        (name, TensorView::new(dtype, shape.to_vec(), data).unwrap())
    };
    safetensors::serialize(tensors.iter().map(view), None).unwrap()
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &str) {
    let error = result.map(drop).unwrap_err();
    assert!(error.to_string().contains(words), "{error}");
    assert_eq!(error.severity(), Severity::Usage, "{error}");
}

#[test]
fn a_tar_like_paddles_loads_transposed_and_is_written_back_the_same() {
    let mut theirs = members();
    // Fields that we do not know: initial_std and initial_smart.
    theirs[1].1.extend(b"\x31\0\0\0\0\0\0\xe0\x3f\x60\x01");
    theirs[2].1 = parameter_file(&[7.0f64, 8.0, 9.0]);
    let parameters = layer();
    let mut test_job = TestJob::new(&parameters, 2, 0);
    test_job.load_file(&tar_of(&theirs)).unwrap();
    assert_eq!(test_job.dense(0), [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
    assert_eq!(test_job.dense(1), [7.0, 8.0, 9.0]);
    assert_eq!(
        members_of(&test_job.tar()),
        members().map(|(name, bytes)| (name.to_owned(), bytes))
    );
}

#[test]
fn a_tar_in_place_of_a_saved_model_is_not_called_damaged() {
    for bytes in [tar_of(&members()), gzip(&tar_of(&members()))] {
        assert_refused(with_file(&bytes, |path| SavedModel::open(&path)), "it is a tar");
    }
}

#[test]
fn filters_have_no_dims_and_their_bias_is_a_column() {
    let parameters = [
        dense("f", ParameterRole::Filters, &[2, 1, 2, 2]),
        dense("g", ParameterRole::FilterBias, &[2]),
    ];
    let mut test_job = TestJob::new(&parameters, 1, 0);
    let members = members_of(&test_job.tar());
    assert_eq!(members[0].1[16..], *cast_slice::<_, u8>(&test_job.dense(0)));
    assert_eq!(members[1].1, b"\x0a\x02_f\x10\x08");
    assert_eq!(members[3].1, b"\x0a\x02_g\x10\x02\x48\x02\x48\x01");
}

#[test]
fn tables_of_many_bands_and_steps_keep_their_bits_through_a_tar_gzip_and_a_folder() {
    let long_name = "n".repeat(120);
    let parameters = [
        dense("w", ParameterRole::Matrix, &[2100, 2003]),
        embedding("e", Some(33_000), 256),
        dense(&long_name, ParameterRole::Bias, &[5]),
    ];
    let mut first = TestJob::new(&parameters, 3, 0);
    first.set_rows(1, &[0, 7, 8, 32_998], |key| key as f32);
    let (tar, matrix) = (first.tar(), first.dense(0));
    let members = members_of(&tar);
    let at = |member: usize, index: usize| &members[member].1[16 + 4 * index..][..4];
    assert_eq!(at(0, 2002 * 2100 + 2098), matrix[2098 * 2003 + 2002].to_le_bytes());
    assert_eq!(at(2, 8 * 256), 8f32.to_le_bytes());
    assert_eq!(at(2, 32_999 * 256 + 255), first.row(1, 32_999)[255].to_le_bytes());

    let folder = TempDir::new().unwrap();
    for (name, bytes) in members.iter().step_by(2).chain([&("done".into(), b"ok".into())]) {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    let open = |bytes: &[u8]| with_file(bytes, |path| StartingModel::open(&path)).unwrap();
    let starts = [open(&tar), open(&gzip(&tar)), StartingModel::open(folder.path()).unwrap()];
    assert!(
        starts[0].identity() == starts[1].identity()
            && starts[0].identity() != starts[2].identity()
    );
    for start in starts {
        let mut second = TestJob::new(&parameters, 2, 1);
        let load_plan = start.plan_for(&parameters, None, MissingParameter::Fail).unwrap();
        assert!((3..=4).contains(&load_plan.steps()));
        second.load(load_plan).unwrap();
        assert!(second.tar() == tar);
    }
}

#[test]
fn safetensors_is_the_same_from_a_job_its_checkpoints_and_itself() {
    let parameters = [
        embedding("hashed", None, 2),
        dense("w", ParameterRole::Matrix, &[3, 3]),
        embedding("ids", Some(4), 1),
        embedding("unseen", None, 1),
    ];
    let mut test_job = TestJob::new(&parameters, 3, 0);
    test_job.set_rows(0, &[u64::MAX, 1 << 63, 9, 0], |key| key.count_ones() as f32);
    test_job.set_rows(2, &[2], |_| 5.0);
    let saved = test_job.safetensors();
    let tensors = SafeTensors::deserialize(&saved).unwrap();
    let data = |name| tensors.tensor(name).unwrap().data();
    assert_eq!(data("hashed.keys"), cast_slice::<_, u8>(&[0, 9, 1 << 63, u64::MAX]));
    assert_eq!(data("hashed.weight"), cast_slice::<f32, u8>(&[0., 0., 2., 2., 1., 1., 64., 64.]));
    let ids = [test_job.row(2, 0)[0], test_job.row(2, 1)[0], 5.0, test_job.row(2, 3)[0]];
    assert_eq!((data("ids.weight"), tensors.len()), (cast_slice(&ids), 6));

    test_job.client.finish(Vec::new).unwrap();
    let checkpoint = &Checkpoint::newest_in(&[&test_job.folder]).unwrap();
    let write = |output: OutputFile<'_>| {
        write_native(
            &mut CheckpointSource { checkpoint, order: KeyOrder::Unsigned, output },
            &parameters,
            output,
        )
    };
    assert_eq!(written_bytes(write), saved);
    let tables = SavedTables::open(&open_native(&saved).unwrap(), &parameters, 0).unwrap();
    assert_eq!(written_bytes(|output| write_native(&mut &tables, &parameters, output)), saved);
}

#[test]
fn rows_are_found_in_memory_and_on_disk() {
    let parameters = [embedding("hashed", None, 2), embedding("ids", Some(3), 1)];
    let mut test_job = TestJob::new(&parameters, 1, 0);
    test_job.set_rows(0, &Vec::from_iter((1..=1000).map(|key| 3 * key)), |key| key as f32);
    test_job.set_rows(1, &[0, 1, 2], |key| key as f32 + 0.5);
    let file = open_native(&test_job.safetensors()).unwrap();
    let keys: Vec<_> = (0..3010).rev().chain([6, 7, 6, u64::MAX]).collect();
    let row = |&key: &u64| [if key % 3 == 0 && key <= 3000 { key as f32 } else { 0.0 }; 2];
    for memory in [0, 700, 1 << 20] {
        let (tables, mut found) =
            (SavedTables::open(&file, &parameters, memory).unwrap(), vec![FoundRows::default(); 2]);
        tables.look_up(&mut (0..1), &keys, &mut found).unwrap();
        assert_eq!(found[0].values, Vec::from_iter(keys.iter().flat_map(row)), "{memory} bytes");
        tables.look_up(&mut (1..2), &[2, 3, 0, 2], &mut found).unwrap();
        assert_eq!(found[1].values, [2.5, 0.0, 0.5, 2.5]);
    }
}

#[test]
fn every_flipped_bit_and_every_cut_of_our_file_is_refused() {
    let parameters = [dense("b", ParameterRole::Bias, &[1]), embedding("e", None, 1)];
    let mut test_job = TestJob::new(&parameters, 1, 0);
    test_job.set_rows(1, &[4], |_| 1.0);
    let saved = test_job.safetensors();
    for bit in 0..8 * saved.len() {
        let mut flipped = saved.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        assert_refused(open_native(&flipped), "copy it again");
    }
    (0..saved.len()).for_each(|len| assert_refused(open_native(&saved[..len]), "cut short"));
    assert_refused(open_native(b"\xff\xff\xff\xff\xff\xff\xff\xff{"), "impossible length");

    let mut edited = saved;
    *edited.last_mut().unwrap() ^= 1;
    assert_refused(open_native(&edited), r#"set "checksum" to null"#);
    let digits = memchr::memmem::find(&edited, b"checksum").unwrap() + 11;
    edited[digits..][..12].copy_from_slice(b"null        ");
    assert_eq!(open_native(&edited).unwrap().names(), ["e.keys", "b", "e.weight"]);
}

#[test]
fn another_programs_safetensors_loads_by_our_names_or_is_refused() {
    let parameters = [dense("w", ParameterRole::Matrix, &[1, 2]), embedding("e", None, 1)];
    let two = cast_slice(&[1.5f32, 2.5]);
    let good = [
        ("w", Dtype::F64, &[1, 2][..], cast_slice(&[0.5f64, 0.25])),
        ("e.keys", Dtype::I64, &[2], cast_slice(&[3i64, -1])),
        ("e.weight", Dtype::F32, &[2, 1], two),
    ];
    let mut test_job = TestJob::new(&parameters, 2, 0);
    test_job.load_file(&foreign_safetensors(&good)).unwrap();
    assert_eq!([test_job.dense(0), test_job.row(1, u64::MAX)].concat(), [0.5, 0.25, 2.5]);

    for (index, tensor, words) in [
        (0, ("w", Dtype::F32, &[2, 1][..], two), r#"[2, 1], but the model's "w" needs [1, 2]"#),
        (0, ("w", Dtype::I32, &[1, 2], two), "is I32; convert it to F32"),
        (
            0,
            ("w", Dtype::F64, &[1, 2], cast_slice(&[0.0, 1e300f64])),
            r#""w" has a value that is not"#,
        ),
        (0, ("v", Dtype::F32, &[1, 2], two), r#"no "w" for the model's "w", only "e.keys""#),
        (1, ("e.keys", Dtype::U64, &[2], &[0; 16]), "does not rise"),
        (1, ("e.keys", Dtype::U64, &[1], &[0; 8]), "needs [1, 1]"),
        (1, ("other", Dtype::U64, &[1], &[0; 8]), "has no keys"),
        (2, ("e.weight", Dtype::F32, &[2, 1], cast_slice(&[0.0, f32::NAN])), "not a finite"),
    ] {
        let mut tensors = good;
        tensors[index] = tensor;
        assert_refused(test_job.load_file(&foreign_safetensors(&tensors)), words);
    }
}

#[test]
fn a_missing_parameter_fails_or_starts_as_asked() {
    let [weight, bias] = layer();
    let parameters = [weight, bias, embedding("e", Some(2), 1)];
    let tar = tar_of(&members()[..2]);
    assert_refused(
        plan(&tar, &parameters, MissingParameter::Fail),
        r#"no "_b" for the model's "b""#,
    );
    let mut test_job = TestJob::new(&parameters, 1, 0);
    let first_bias = test_job.dense(1);
    test_job.load(plan(&tar, &parameters, MissingParameter::Rand).unwrap()).unwrap();
    assert_eq!((test_job.dense(0)[1], test_job.dense(1)), (4.0, first_bias));
    test_job.load(plan(&tar, &parameters, MissingParameter::Zero).unwrap()).unwrap();
    assert_eq!([test_job.dense(1), test_job.row(2, 1)].concat(), [0.0; 4]);
    assert_refused(
        plan(&tar, &[embedding("e", None, 1)], MissingParameter::Zero),
        "init = \"zeros\"",
    );
}

#[test]
fn a_tar_that_is_cut_damaged_or_of_another_shape_is_refused() {
    let refuse =
        |bytes: &[u8], words| assert_refused(plan(bytes, &layer(), MissingParameter::Fail), words);
    let (whole, packed) = (tar_of(&members()), gzip(&tar_of(&members())));
    (0..whole.len()).step_by(8).for_each(|len| refuse(&whole[..len], ""));
    (0..packed.len()).rev().step_by(7).for_each(|len| refuse(&packed[..len], ""));
    let mut flipped = packed;
    let value = memchr::memmem::find(&flipped, &6f32.to_le_bytes()).unwrap();
    flipped[value] ^= 1;
    refuse(&flipped, "checksum");
    refuse(&b"label,value\n".repeat(100), "neither safetensors nor Paddle's tar");

    let header = |words: [u32; 4]| [cast_slice(&words), &[0u8; 24][..]].concat();
    for (index, member, words) in [
        (0, ("_w", header([0, 4, u32::MAX, u32::MAX])), "claims 18446744073709551615 values"),
        (0, ("_w", header([1, 4, 6, 0])), "MKL-DNN"),
        (0, ("_w", header([0, 0, 6, 0])), "not a parameter file"),
        (0, ("_w", header([0, 8, 3, 0])), "has shape [3]"),
        (
            1,
            ("_w.protobuf", b"\x48\x03\x48\x02".into()),
            r#"[3, 2], but the model's "w" needs [2, 3]"#,
        ),
        (1, ("_w.protobuf", b"\x0a\xff\xff\xff\xff\x0f".into()), "is damaged"),
        (2, ("_w", header([0, 4, 6, 0])), "there twice"),
        (2, (&*"n".repeat(10_000), header([0, 4, 6, 0])), "a name is too long"),
    ] {
        let mut members: [(&str, _); 4] = members();
        members[index] = member;
        refuse(&tar_of(&members), words);
    }
    assert_refused(plan(&whole, &[embedding("w", None, 3)], MissingParameter::Rand), "`rows = N`");
}

#[test]
fn a_damaged_file_in_a_pass_folder_is_not_taken_for_a_missing_one() {
    let folder = TempDir::new().unwrap();
    let [(_, weight), _, (_, bias), _] = members();
    fs::write(folder.path().join("_w"), &weight[..20]).unwrap();
    assert_refused(StartingModel::open(folder.path()), "it holds neither");
    fs::write(folder.path().join("_b"), bias).unwrap();
    let start = StartingModel::open(folder.path()).unwrap();
    assert_refused(start.plan_for(&layer(), None, MissingParameter::Rand), "claims 6 values");
}

#[test]
fn what_a_tar_cannot_hold_is_refused_up_front() {
    let named = |name: &str| Parameter {
        paddle_names: vec![name.into()],
        ..dense("v", ParameterRole::Bias, &[1])
    };
    for (second, words) in [
        (embedding("e", None, 1), r#""e" is hashed"#),
        (named("_b"), r#""b" and "v" would both be "_b""#),
        (named("../up"), "cannot name a parameter"),
    ] {
        let parameters = [dense("b", ParameterRole::Bias, &[1]), second];
        assert_refused(paddle::check_writable(&parameters, "out.tar".as_ref()), words);
    }
}

#[test]
fn a_full_disk_in_mid_table_leaves_the_client_usable() {
    let parameters = [embedding("e", None, 256)];
    let mut test_job = TestJob::new(&parameters, 2, 0);
    test_job.set_rows(0, &Vec::from_iter(0..5000), |_| 1.0);
    let (before, full) =
        (test_job.safetensors(), fs::File::options().write(true).open("/dev/full").unwrap());
    let output = OutputFile::new(&full, "model".as_ref());
    let error =
        write_native(&mut LiveSource(&mut test_job.client), &parameters, output).unwrap_err();
    assert!(matches!(error, Error::Storage { .. }) && error.to_string().contains("No space"));
    assert!(test_job.safetensors() == before);
}
