//! The HTML and the SVG, in a real browser.

use crate::support::{Desk, example, fixture};
use anyhow::{Context, Result, ensure};
use lab::{Cpus, Kind, Load, Server};
use std::process::Command;

crate::scenarios! {
    the_report_has_a_curve_and_no_script_error: [Browser],
    choosing_a_route_changes_the_functions: [Root, Nginx, Browser],
    no_page_overflows_or_overlaps_at_any_width: [Browser],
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

/// Loads a page in a frame of this width, and returns the value of a script that is run in it.
fn evaluate(desk: &Desk, name: &str, width: u32, script: &str) -> Result<String> {
    let report_value = format!("<script>onload = () => parent.postMessage({script}, '*')</script>");
    desk.write("inner.html", desk.read(name)? + &report_value)?;
    let show_value =
        "<script>onmessage = event => document.querySelector('pre').textContent = event.data</script>";
    desk.write(
        "outer.html",
        format!("{show_value}<pre>unset</pre><iframe width={width} src=inner.html></iframe>"),
    )?;
    let (page, errors) = open(desk, "outer.html")?;
    ensure!(errors.is_empty(), "{errors:?}");
    Ok(page.split("<pre>").nth(1).and_then(|rest| rest.split("</pre>").next()).context("no value")?.into())
}

fn choosing_a_route_changes_the_functions(desk: &Desk) -> Result<()> {
    let server = Server::start(Kind::Fl1, 1, Cpus::Last)?;
    let _load = Load::start(&server, &[("/loop", 1), ("/split", 4)], 120)?;
    desk.run(&format!("record --budget off -F 499 -d 2s -p {} -o a.clens", server.pid()))?;
    desk.run("report a.clens --html a.html")?;
    // The script gives the text of the pane that is shown, and then the source of its flamegraph.
    let after_choosing = |row: &str| {
        let script = format!(
            "([...document.querySelectorAll('label')].find(label => label.innerText == '{row}').click(),
            [...document.querySelectorAll('.pane')].filter(pane => pane.checkVisibility())
                .map(pane => pane.innerText + '@@' + pane.querySelector('iframe').srcdoc).join())"
        );
        evaluate(desk, "a.html", 1400, &script)
    };
    for (row, expected) in [("everything", [true, true]), ("/loop", [true, false]), ("/split", [false, true])]
    {
        let shown = after_choosing(row)?;
        let (table, flamegraph) = shown.split_once("@@").context(shown.clone())?;
        for text in [table, flamegraph] {
            assert_eq!(
                ["hot_loop", "three_parts"].map(|name| text.contains(name)),
                expected,
                "{row}: {table}"
            );
        }
    }
    Ok(())
}

/// Opens every fold, and lists the elements that pass the page's edge and the chart labels that overlap.
const LAYOUT_FAULTS: &str = "(() => {
    document.querySelectorAll('details').forEach(fold => fold.open = true);
    const boxes = query => [...document.querySelectorAll(query)].filter(found => found.checkVisibility())
        .map(found => [found.textContent, found.getBoundingClientRect()]);
    const outside = boxes('td, th, p, li, h3, span').filter(([, box]) => box.left < 0 || box.right > innerWidth);
    const labels = boxes('.chart span, .chart .label');
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom - 1 && b.top < a.bottom - 1;
    const overlapping = labels.filter(([, a]) => labels.some(([, b]) => a != b && meet(a, b)));
    return [...outside, ...overlapping].map(([text]) => text).join('|');
})()";

fn no_page_overflows_or_overlaps_at_any_width(desk: &Desk) -> Result<()> {
    desk.write("broken.html", "<p style='width:900px'>planted</p>")?;
    assert_eq!(evaluate(desk, "broken.html", 400, LAYOUT_FAULTS)?, "planted");

    desk.run(&format!("report {} --html report.html", fixture("")))?;
    let sheet = example("gen13-published.csv");
    desk.command(&format!("compare {sheet} --by config --policy fl2-on-gen13 --html compare.html"))
        .output()?;
    for (page, width) in [("report.html", 400), ("report.html", 1400), ("compare.html", 400)] {
        assert_eq!(evaluate(desk, page, width, LAYOUT_FAULTS)?, "", "{page} at {width} px");
    }
    Ok(())
}
