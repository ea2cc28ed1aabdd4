//! HTTPS.

use std::process::Command;

use crate::site::{Said, Site, assert_says};
use crate::teams::{answer, http};

/// Writes `cert.pem` and `key.pem`, and keeps a copy of the first under `name`.
fn issue(site: &Site, name: &str) {
    let words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem -subj /CN=allot \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    assert!(
        Command::new("openssl").args(words.split(' ')).current_dir(site.path("")).output().unwrap().status.success()
    );
    site.write(name, &site.read("cert.pem"));
}

#[test]
#[ignore = "needs openssl"]
fn tls_is_checked_by_clients_and_a_renewed_certificate_is_taken_up() {
    let mut site = Site::without_server();
    site.write("junk", "no key");
    issue(&site, "first.pem");
    assert_says(&site.refusal("serve --tls-cert cert.pem --tls-key junk"), &["both in PEM"]);
    site.serve_flags = "--tls-cert cert.pem --tls-key key.pem".to_owned();
    site.start();
    assert_eq!(site.allot("run -- echo hello"), "hello\n");

    let info = site.info().unwrap();
    let ask = |url: &str, authority: &str| {
        let output = site
            .command("jobs")
            .envs([("ALLOT_URL", url), ("ALLOT_TOKEN", &info.token), ("ALLOT_CA_FILE", authority)])
            .output();
        output.unwrap().status.success()
    };
    assert_eq!([ask(&info.url, "first.pem"), ask(&info.url, "")], [true, false]);
    issue(&site, "second.pem");
    assert_eq!([ask(&info.url, "first.pem"), ask(&info.url, "second.pem")], [false, true]);
    site.write("key.pem", "half written");
    assert!(ask(&info.url, "second.pem"));
}

pub fn pinning(fingerprint: &str) -> reqwest::blocking::Client {
    let pin: allot_server::Fingerprint = fingerprint.parse().unwrap();
    reqwest::blocking::Client::builder().no_proxy().tls_backend_preconfigured(pin.client_config()).build().unwrap()
}

#[test]
fn beyond_loopback_the_server_speaks_only_tls_and_a_login_pins_its_certificate() {
    let mut site = Site::without_server();
    site.serve_flags = "--listen 0.0.0.0:0 --mesos-listen 0.0.0.0:0".to_owned();
    site.start();
    let (info, status) = (site.info().unwrap(), site.json("server status"));
    let fingerprint = status["fingerprint"].as_str().unwrap();
    for url in [&info.url, status["mesos_url"].as_str().unwrap()] {
        let plain = http().get(format!("{}/api/v1/jobs", url.replace("https:", "http:"))).bearer_auth(&info.token);
        assert_eq!(answer(plain).1["error"]["code"], "tls_only");
        pinning(fingerprint).get(url).send().unwrap();
    }
    let allot = env!("CARGO_BIN_EXE_allot");
    assert_eq!(site.allot(&format!("run --master -- {allot} run -- echo child")), "child\n");

    site.write("token", &info.token);
    let from_afar = |site: &Site, words: &str| {
        let mut command = site.command(words);
        command.env_remove("ALLOT_HOME").env("XDG_CONFIG_HOME", site.path("config"));
        Said::from(command.stdin(std::fs::File::open(site.path("token")).unwrap()).output().unwrap())
    };
    let log_in = |flags: String| from_afar(&site, &format!("login {} {flags}", info.url));
    assert_says(&log_in(String::new()).err, &["--fingerprint"]);
    assert_says(&log_in(format!("--fingerprint {}", "0".repeat(64))).err, &["another fingerprint"]);
    assert_eq!(log_in(format!("--fingerprint {}", fingerprint.to_uppercase())).code, 0);
    site.crash();
    site.start();
    assert_eq!(from_afar(&site, "jobs").code, 0);
    let mut by_file = site.command("jobs");
    by_file
        .envs([("ALLOT_URL", &info.url), ("ALLOT_TOKEN", &info.token)])
        .env("ALLOT_CA_FILE", site.home().join("server.crt"));
    assert!(by_file.output().unwrap().status.success());

    site.crash();
    site.serve_flags += " --plain-http";
    site.start();
    assert!(site.get("/server")["url"].as_str().unwrap().starts_with("http://"));
}

#[test]
#[ignore = "needs the Python packages"]
fn python_client_pins_the_certificate_too() {
    let mut site = Site::without_server();
    site.serve_flags = "--listen 0.0.0.0:0".to_owned();
    site.start();
    let python = crate::teams::python_folder().join("bin/python");
    let run = |first: &str| {
        site.write("list.py", &format!("import os, allot\n{first}\nprint(len(list(allot.Client().jobs())))"));
        site.try_allot(&format!("run --master -- {} list.py", python.display()))
    };
    assert_eq!(run("").out, "0\n");
    assert_says(&run("os.environ['ALLOT_FINGERPRINT'] = '00'").err, &["another fingerprint"]);
}
