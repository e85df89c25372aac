//! The object store's folder, against a real MinIO server.

mod minio;

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use minio::Minio;
use outrigger_disk::{Files, ObjectFolder, is_url, open_url_with};

fn write(folder: &dyn Files, name: &str, bytes: &[u8]) -> io::Result<()> {
    let mut file = folder.create(name)?;
    file.write_all(bytes)?;
    file.sync()
}

fn read(folder: &dyn Files, name: &str) -> io::Result<Vec<u8>> {
    let file = folder.open(name)?;
    let mut bytes = vec![0; file.size() as usize];
    let mut offset = 0;
    while let len @ 1.. = file.read_at(&mut bytes[offset..], offset as u64)? {
        offset += len;
    }
    Ok(bytes)
}

/// Bytes in which no two parts of an upload are alike.
fn pattern(len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..=250).collect();
    let mut bytes = period.repeat(len / period.len() + 1);
    bytes.truncate(len);
    bytes
}

fn with(mut variables: Vec<(String, String)>, name: &str, value: &str) -> Vec<(String, String)> {
    variables.retain(|(other, _)| other != name);
    variables.push((name.into(), value.into()));
    variables
}

/// The error of each kind of call.
fn errors_of(folder: &dyn ObjectFolder) -> Vec<io::Error> {
    let outcomes = [
        folder.list().map(drop),
        folder.open("a").map(drop),
        write(folder, "a", b"small"),
        write(folder, "a", &vec![0; 9 << 20]),
        folder.remove("a"),
        folder.read_tagged("a").map(drop),
        folder.write_if("a", b"", None).map(drop),
    ];
    outcomes.into_iter().map(Result::unwrap_err).collect()
}

/// A server on loopback that gives every request the same answer.
fn answering(status: &'static str, body: &'static str) -> Arc<dyn ObjectFolder> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let variables = minio::variables_for(listener.local_addr().unwrap().port());
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let mut request = BufReader::new(&socket);
            let head =
                (&mut request).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let lengths =
                head.filter_map(|line| line.strip_prefix("content-length: ")?.parse::<u64>().ok());
            let len = lengths.sum();
            io::copy(&mut request.take(len), &mut io::sink()).unwrap();
            let head =
                format!("ETag: \"1\"\r\nConnection: close\r\nContent-Length: {}", body.len());
            write!(&socket, "HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}").unwrap();
        }
    });
    open_url_with(&minio::url("job"), variables).unwrap()
}

#[test]
fn files_are_written_listed_read_and_removed() {
    let Some(minio) = Minio::start() else { return };
    let folder = minio.open("jobs/a b+ü/");
    assert_eq!(folder.path(), Path::new("s3://bucket/jobs/a b+ü"));
    assert!(folder.list().unwrap().files.is_empty());
    write(&*folder, "empty", b"").unwrap();
    write(&*folder, "five", b"12345").unwrap();
    write(&*folder.object_folder("shard-0"), "inner", b"1").unwrap();
    write(&*minio.open("jobs/a b+üx"), "neighbour", b"1").unwrap();
    let listing = folder.list().unwrap();
    assert_eq!(Vec::from_iter(listing.files), [("empty".into(), 0), ("five".into(), 5)]);
    assert_eq!(Vec::from_iter(listing.folders), ["shard-0"]);
    assert_eq!(read(&*folder, "empty").unwrap(), b"");
    assert_eq!(read(&*folder.subfolder("shard-0"), "inner").unwrap(), b"1");
    assert!(folder.subfolder("five").list().unwrap().files.is_empty());

    let (five, mut bytes) = (folder.open("five").unwrap(), [0; 4]);
    assert_eq!(five.read_at(&mut bytes, 3).unwrap(), 2);
    assert_eq!(&bytes, b"45\0\0");
    assert_eq!(five.read_at(&mut bytes, 5).unwrap(), 0);
    write(&*folder, "five", b"other").unwrap();
    assert_eq!(five.read_at(&mut bytes, 0).unwrap_err().kind(), ErrorKind::NotFound);

    folder.remove("five").unwrap();
    folder.remove("five").unwrap();
    assert_eq!(read(&*folder, "five").unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(folder.rename("empty", "b").unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn a_large_file_appears_whole_or_not_at_all() {
    let Some(mut minio) = Minio::start() else { return };
    let folder = minio.open("job");
    for len in [8 << 20, 16 << 20, (48 << 20) + 1] {
        write(&*folder, "large", &pattern(len)).unwrap();
        assert!(read(&*folder, "large").unwrap() == pattern(len), "{len} bytes");
    }

    let mut dropped = folder.create("dropped").unwrap();
    dropped.write_all(&pattern(9 << 20)).unwrap();
    assert_eq!(minio.unfinished_uploads(), 1);
    drop(dropped);
    assert_eq!(minio.unfinished_uploads(), 0);

    let mut interrupted = folder.create("interrupted").unwrap();
    interrupted.write_all(&pattern(9 << 20)).unwrap();
    minio.kill();
    assert_eq!(interrupted.write_all(&pattern(48 << 20)).unwrap_err().kind(), ErrorKind::Other);
    for error in errors_of(&*folder) {
        assert_eq!(error.kind(), ErrorKind::Other, "{error}");
        assert!(error.to_string().contains("failed: Connection refused"), "{error}");
    }
    minio.restart();
    interrupted.sync().unwrap_err();
    assert_eq!(Vec::from_iter(folder.list().unwrap().files.keys()), ["large"]);
}

#[test]
fn a_conditional_write_happens_only_if_its_condition_holds() {
    let Some(minio) = Minio::start() else { return };
    let folder = minio.open("job");
    assert_eq!(folder.read_tagged("lease").unwrap(), None);
    let first = folder.write_if("lease", b"1", None).unwrap().unwrap();
    assert_eq!(folder.write_if("lease", b"2", None).unwrap(), None);
    assert_eq!(folder.read_tagged("lease").unwrap(), Some((b"1".to_vec(), first.clone())));
    let second = folder.write_if("lease", b"2", Some(&first)).unwrap().unwrap();
    assert_eq!(folder.write_if("lease", b"3", Some(&first)).unwrap(), None);
    assert_eq!(read(&*folder, "lease").unwrap(), b"2");
    folder.remove("lease").unwrap();
    assert_eq!(folder.write_if("lease", b"3", Some(&second)).unwrap(), None);
}

#[test]
fn wrong_keys_and_a_missing_bucket_are_permanent_errors() {
    let Some(minio) = Minio::start() else { return };
    for name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"] {
        let folder = open_url_with(&minio::url("job"), with(minio.variables(), name, "wrong-key"));
        for error in errors_of(&*folder.unwrap()) {
            assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
            assert!(!error.to_string().contains("-key"), "{error}");
        }
    }
    for error in errors_of(&*open_url_with("s3://missing/job", minio.variables()).unwrap()) {
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        assert!(error.to_string().contains("has no such bucket; create it"), "{error}");
    }
}

#[test]
fn a_store_that_ignores_or_refuses_conditions_is_a_permanent_error() {
    for status in ["200 OK", "501 Not Implemented"] {
        let error = answering(status, "").write_if("lease", b"1", None).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().starts_with("the store has no conditional writes"), "{error}");
    }
}

#[test]
fn only_the_code_of_a_refusal_is_shown() {
    let body = "<Error><Code>SlowDown</Code>\n<AWSAccessKeyId>test-key-id</AWSAccessKeyId></Error>";
    let error = answering("503 Slow Down", body).list().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Other);
    assert!(error.to_string().ends_with("failed (HTTP status 503, SlowDown)"), "{error}");
    let error = answering("301 Moved Permanently", "").list().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().ends_with("check AWS_REGION"), "{error}");
}

#[test]
fn bad_urls_and_variables_are_refused_before_any_request() {
    let refusal = |url: &str, name: &str, value: &str| {
        let error = open_url_with(url, with(minio::variables_for(1), name, value)).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(!error.to_string().contains("hidden"), "{error}");
        error.to_string()
    };
    for (url, expected) in [
        ("gs://bucket/job", "does not start with s3://"),
        ("s3://", "no valid bucket"),
        ("s3://id:hidden@bucket/job", "no valid bucket"),
        ("s3://bucket/a//b", "an empty part"),
        ("s3://bucket/a/../b", "an empty part"),
    ] {
        assert!(refusal(url, "OTHER", "").contains(expected), "{url}");
    }
    for (name, value, expected) in [
        ("AWS_SECRET_ACCESS_KEY", "", "set both"),
        ("AWS_ACCESS_KEY_ID", "hidden\n", "a line break"),
        ("AWS_ALLOW_HTTP", "", "set AWS_ALLOW_HTTP=true"),
        ("AWS_ENDPOINT_URL_S3", "127.0.0.1:1", "is no address"),
        ("AWS_ENDPOINT_URL_S3", "http://id:hidden@127.0.0.1:1", "is no address"),
    ] {
        assert!(refusal("s3://bucket/job", name, value).contains(expected), "{name}");
    }
    assert!(is_url(Path::new("gs://bucket")) && !is_url(Path::new("./s3://bucket")));
}
