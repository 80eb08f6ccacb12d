//! The HTML and the SVG, in a real browser.

use crate::support::{Desk, fixture};
use anyhow::{Result, ensure};
use std::process::Command;

crate::scenarios! {
    the_report_has_a_curve_and_no_script_error: [Browser],
}

/// The document once its scripts have run, and what they wrote to the console.
pub fn open(desk: &Desk, name: &str) -> Result<(String, Vec<String>)> {
    let mut browser = Command::new("timeout");
    browser.args(["120", "chromium", "--headless", "--disable-gpu", "--dump-dom", "--enable-logging=stderr"]);
    browser.args([
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--virtual-time-budget=2000",
    ]);
    // Chromium does not start as root with its sandbox on. The page is our own.
    browser.args(lab::is_root().then_some("--no-sandbox"));
    browser.arg(format!("--user-data-dir={}", desk.path("browser").display()));
    let done = browser.arg(format!("file://{}", desk.path(name).display())).output()?;
    let log = String::from_utf8_lossy(&done.stderr);
    ensure!(done.status.success(), "chromium ended with {}:\n{log}", done.status);
    Ok((
        String::from_utf8(done.stdout)?,
        log.lines().filter(|line| line.contains(":CONSOLE")).map(Into::into).collect(),
    ))
}

fn the_report_has_a_curve_and_no_script_error(desk: &Desk) -> Result<()> {
    desk.write("broken.html", "<iframe srcdoc='<script>planted()</script>'></iframe>")?;
    assert_eq!(open(desk, "broken.html")?.1.len(), 1, "this test can't see script errors");

    let file = fixture("v1-nginx.clens");
    desk.run(&format!("report {file} --html a.html"))?;
    desk.run(&format!("flamegraph {file} -o a.svg"))?;
    let (page, errors) = open(desk, "a.html")?;
    assert_eq!(errors, [""; 0]);
    let points =
        page.split("<polyline class=\"line\" points=\"").nth(1).and_then(|rest| rest.split('"').next());
    assert!(
        points.is_some_and(|points| points.split(' ').count() > 2 && !points.contains("NaN")),
        "{points:?}"
    );
    assert!(page.contains("<iframe") && page.contains("Gen 13"));

    let (picture, errors) = open(desk, "a.svg")?;
    assert!(errors.is_empty() && !picture.contains("parsererror"), "{errors:?}");
    Ok(())
}
