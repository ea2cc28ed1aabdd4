//! HTTPS.

use std::process::Command;

use crate::site::{Site, assert_says};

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
