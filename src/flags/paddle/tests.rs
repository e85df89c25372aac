use std::fs;

use super::*;

fn translate(line: &str, variables: &[(&str, &str)]) -> Result<Translation, Failure> {
    let arguments = ["outrigger"].into_iter().chain(line.split(' ')).map(OsString::from).collect();
    let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
    Translation::new(&crate::flags::program::<crate::Cli>(), arguments, variables)
}

#[track_caller]
fn rewritten(line: &str, variables: &[(&str, &str)]) -> String {
    let arguments = translate(line, variables).unwrap().arguments;
    arguments[1..].join(" ".as_ref()).into_string().unwrap()
}

#[track_caller]
fn assert_refused(line: &str, variables: &[(&str, &str)], words: &str) {
    let failure = translate(line, variables).unwrap_err();
    assert!(failure.to_string().contains(words) && failure.status() == 2, "{failure}");
}

#[test]
fn every_spelling_of_gflags_is_read() {
    for (line, expected) in [
        ("pserver -port 0x1bFC -ports-num=2", "pserver --port=7164 --ports_num=2"),
        ("--json train -save_only_one=Yes", "--json train --save_only_one"),
        ("train --save_only_one --nosave_only_one --use_gpu=False", "train"),
        (
            "train --header N --noheader --header",
            "train --header=false --header=false --header=true",
        ),
        ("train --train_data a b -seed -1", "train --train_data=a --train_data=b --seed=-1"),
        ("train --label -port --seed --json", "train --label=-port --seed --json"),
        ("train --seed=1 --sede 2", "train --sede 2 --seed=1"),
        ("bench latency -size 1", "bench latency -size 1"),
    ] {
        assert_eq!(rewritten(line, &[]), expected);
    }
    assert_refused("train --local 0", &[], "write --local=1 or --local=0");
    assert_refused("train --use_gpu=2", &[], "--use_gpu cannot be \"2\"");
}

#[test]
fn flags_without_a_meaning_get_one_notice_that_shows_no_value() {
    let line =
        "pserver --use_gpu=0 --comment job7 --fs_ugi=me,secret --trainer_count=4 --comment=x";
    let translation = translate(line, &[]).unwrap();
    assert_eq!(translation.arguments, ["outrigger", "pserver"]);
    assert_eq!(
        translation.notices,
        [
            "ignoring Paddle's flags that have no meaning here: --comment, --fs_ugi, --trainer_count, \
          --use_gpu; see docs/from-paddle.md"
        ]
    );
    let defaults =
        "train --job=train --start_pass=0 --init_model_path= --saving_period_by_batches=0";
    let translation = translate(defaults, &[]).unwrap();
    assert_eq!((translation.arguments.len(), translation.notices.len()), (2, 0));
}

#[test]
fn what_would_be_another_job_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let conf = folder.path().join("trainer_config.conf");
    fs::write(&conf, "# A model\nfrom paddle.trainer_config_helpers import *\n").unwrap();
    for config in ["alexnet.py", conf.to_str().unwrap()] {
        assert_refused(&format!("train --config={config}"), &[], "docs/from-paddle.md");
    }
    assert_refused("train --job=test", &[], "--num_passes=0");
    assert_refused("train --start_pass=3", &[], "--init_model_path");
    assert_refused("train --start_pserver", &[], "outrigger launch");
}

#[test]
fn local_decides_whether_there_are_pservers() {
    assert_eq!(rewritten("train --local=0", &[]), "train --pservers=127.0.0.1");
    assert_eq!(rewritten("train --nolocal --pservers=a", &[]), "train --pservers=a");
    assert_eq!(rewritten("train --local", &[("PADDLE_PSERVERS", "a")]), "train");
}

#[test]
fn a_flag_beats_an_init_variable_which_beats_the_wrappers() {
    let variables = [
        ("PADDLE_PORT", "1"),
        ("PADDLE_INIT_PORT", "2"),
        ("PADDLE_PORTS_NUM", "3"),
        ("PADDLE_TRAINER_ID", "4"),
        ("PADDLE_INIT_USE_GPU", "False"),
        ("PADDLE_PSERVERS", ""),
        ("PADDLE_SEED", "5"),
    ];
    assert_eq!(rewritten("train", &variables), "train --port=2 --ports_num=3 --trainer_id=4");
    assert_eq!(rewritten("pserver --port 6", &variables), "pserver --port=6 --ports_num=3");
    assert_eq!(
        translate("train", &variables).unwrap().origin("port", "2"),
        Some("PADDLE_INIT_PORT")
    );
    assert_refused("train", &[("PADDLE_INIT_PROT", "1")], "PADDLE_INIT_PROT stands for no flag");
}

#[test]
fn the_number_of_trainers_is_one_flag_under_two_names() {
    let variables = [("PADDLE_NUM_GRADIENT_SERVERS", "4")];
    for command in ["train", "pserver", "launch"] {
        for (flags, count) in [("", 4), (" --num_trainers 2", 2), (" -num-gradient-servers=0x3", 3)]
        {
            let expected = format!("{command} --num_trainers={count}");
            assert_eq!(rewritten(&format!("{command}{flags}"), &variables), expected);
        }
        let both = format!("{command} --num_gradient_servers=3 --num_trainers=2");
        assert_refused(&both, &[], "--num_trainers is 2 and --num_gradient_servers 3");
    }
    for line in ["drill --num_gradient_servers 3", "bench step --num-gradient-servers 3"] {
        let words = ["outrigger"].into_iter().chain(line.split(' '));
        let mut matches =
            &crate::flags::program::<crate::Cli>().try_get_matches_from(words).unwrap();
        while let Some((_, inner)) = matches.subcommand() {
            matches = inner;
        }
        assert_eq!(matches.get_one("num_trainers"), Some(&3u32));
    }
}

#[test]
fn a_flagfile_takes_its_place_among_the_flags() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, content: &[u8]| {
        fs::write(folder.path().join(name), content).unwrap();
        format!("{}/{name}", folder.path().display())
    };
    let utf16: Vec<u8> = "\u{feff}--seed=3\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let inner = write("inner", &utf16);
    let text = format!(
        "\u{feff}# Ours\r\n\r\n -seed = 2 \r\n--flagfile={inner}\n--sede=9\n--label \"a b\""
    );
    let outer = write("outer", text.as_bytes());
    let line = format!("train --seed=1 --flagfile {outer} --seed=4");
    assert_eq!(rewritten(&line, &[]), "train --seed=1 --label=a b --seed=4");
    let lists = format!("train --flagfile {} --train_data c d", write("list", b"--train_data=a"));
    assert_eq!(rewritten(&lists, &[]), "train --train_data=c --train_data=d");
    let line = format!("train --seed=1 --flagfile {outer}");
    assert_eq!(rewritten(&line, &[]), "train --seed=1 --seed=2 --seed=3 --label=a b");
    let translation = translate(&line, &[]).unwrap();
    assert_eq!(translation.origin("seed", "2"), Some(format!("{outer}:3").as_str()));
    assert_eq!(
        translation.notices,
        [format!("{outer}: skipping flags that `train` does not have: --sede in line 5")]
    );

    let refused = |content: &[u8], words| {
        assert_refused(&format!("train --flagfile={}", write("bad", content)), &[], words)
    };
    refused(b"--seed=1\nseed=2\n", "bad:2: the line is no flag");
    refused(b"\n--local=maybe\n", "bad:2: --local cannot be");
    refused(format!("--flagfile={}/bad", folder.path().display()).as_bytes(), "names itself");
    refused(&[b'#'; 2 << 20], "longer than the limit");
    assert_refused("train --flagfile=/nonexistent", &[], "cannot be read");
}
