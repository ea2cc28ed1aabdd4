//! Reaching a worker's port.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::site::{Site, assert_says};

/// Sends some bytes through `allot port-forward` to a worker that echoes them, which is then cancelled.
pub fn check_echo(site: &Site, id: &str, target: &str) {
    let mut forwarder = site.spawn(&format!("port-forward {id} {target}"), "forward");
    let said = site.await_text("forward.out", " to port ");
    let mut stream = TcpStream::connect(said.split(' ').nth(1).unwrap()).unwrap();
    let sent: Vec<u8> = (0..=255).cycle().take(20_000).collect();
    stream.write_all(&sent).unwrap();
    let mut echo = vec![0; sent.len()];
    stream.read_exact(&mut echo).unwrap();
    assert!(echo == sent);
    assert_says(&site.allot("audit"), &["connected to port", &format!("worker 1 of job {id}")]);

    site.allot(&format!("cancel {id}"));
    assert_eq!(forwarder.exit_code(), Some(1));
    assert!(stream.read(&mut echo).is_ok_and(|count| count == 0));
    assert_says(&site.refusal(&format!("port-forward {id} {target}")), &["not running", "cancelled"]);
}

#[test]
#[ignore = "needs Python"]
fn python_server_in_a_gangs_second_worker_is_reached_until_the_job_ends() {
    let site = Site::new();
    let echo = "import os, socket\ns = socket.create_server(('127.0.0.1', 0))\n\
        open('port' + os.environ['RANK'], 'w').write(f'{s.getsockname()[1]}\\n')\nc, _ = s.accept()\n\
        while data := c.recv(999): c.sendall(data)";
    site.write("echo.py", echo);
    let id = site.submit("--workers 2", "exec python3 echo.py");
    let port = site.await_text("port1", "\n");
    assert_says(&site.refusal(&format!("port-forward {id} --worker 2 1")), &["no worker 2"]);
    check_echo(&site, &id, &format!("--worker 1 {}", port.trim()));
}
